"""Text to token ids and back, on the `tokenizers` library."""

import functools
import re
import secrets
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from gpuffn import checks
from gpuffn.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from gpuffn.llm.text.templates import render_template

Messages = Sequence[Mapping[str, Any]]


def token_ids(name: str, value: object, vocabulary: int = 2**32) -> list[int]:
    ids = checks.array(name, value)
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise ArgumentTypeError(f"{name} must be a flat list of token ids, got {ids.dtype} of shape {ids.shape}")
    if ids.size and not 0 <= ids.min() <= ids.max() < vocabulary:
        raise ArgumentError(f"{name} must hold token ids from 0 to {vocabulary - 1}, got {ids.min()} to {ids.max()}")
    return list(ids.tolist())


def _checked_text(name: str, text: object) -> str:
    if not isinstance(text, str):
        raise ArgumentTypeError(f"{name} must be text, got {type(text).__name__}")
    try:
        text.encode()
    except UnicodeError as error:
        raise ArgumentError(f"{name} must be valid Unicode, got a lone surrogate at index {error.args[2]}") from None
    return text


def _checked_messages(messages: object) -> list[dict[str, Any]]:
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise ArgumentTypeError(f"messages must be a list of dicts with a role and content, got {messages!r:.60}")
    checked = []
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping) or "role" not in message or "content" not in message:
            raise ArgumentTypeError(f"messages[{index}] must be a dict with a role and content, got {message!r:.60}")
        content = message["content"]
        if isinstance(content, list):
            if not all(isinstance(part, Mapping) and part.get("type") == "text" for part in content):
                raise ArgumentError(f"messages[{index}] must have only text parts, got {content!r:.80}")
            content = "".join(_checked_text(f"messages[{index}]'s text", part.get("text")) for part in content)
        _checked_text(f"messages[{index}]['role']", message["role"])
        checked.append({**message, "content": _checked_text(f"messages[{index}]['content']", content)})
    return checked


def _map_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, Mapping):
        return {_map_text(key, change): _map_text(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map_text(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


class Tokenizer:
    def __init__(
        self,
        core: Any,
        origin: str,
        named: Mapping[str, str],
        add_bos: bool,
        template: str,
        end_spellings: Collection[str] = (),
    ) -> None:
        self.core, self.chat_template = core, template
        self._origin, self._named = origin, named
        self._lock = threading.Lock()
        self.bos_id: int | None = core.token_to_id(named.get("bos_token", ""))
        self.eos_id: int | None = core.token_to_id(named.get("eos_token", ""))
        self._add_bos = add_bos and self.bos_id is not None
        self._specials = {index: token for index, token in core.get_added_tokens_decoder().items() if token.special}
        spelled = {index for index, token in self._specials.items() if token.content in end_spellings}
        self.end_ids = frozenset(spelled | ({self.eos_id} if self.eos_id is not None else set()))

    def encode(self, text: str, *, add_bos: bool = True) -> list[int]:
        """Token ids, with one BOS where the model has one. A special token's spelling becomes that token."""
        ids: list[int] = self.core.encode(_checked_text("text", text), add_special_tokens=False).ids
        if add_bos and self._add_bos and self.bos_id is not None and ids[:1] != [self.bos_id]:
            ids.insert(0, self.bos_id)
        return ids

    def decode(self, ids: Sequence[int], *, skip_special_tokens: bool = True) -> str:
        return str(self.core.decode(token_ids("ids", ids), skip_special_tokens=skip_special_tokens))

    def encode_chat(self, messages: Messages, *, add_generation_prompt: bool = True, **options: object) -> list[int]:
        """The ids of a conversation, by the model's template. A special token's spelling in a message stays text."""
        if not self.chat_template:
            raise UnsupportedError(f"{self._origin} has no chat template: continue plain text with generate, or --raw")
        # Spellings go through the template under stand-ins, so that the template's own can be told from them.
        nonce, hidden = secrets.token_hex(8), dict[str, int]()

        def hide(text: str) -> str:
            return self._spellings.sub(lambda match: f"{nonce}{hidden.setdefault(match[0], len(hidden))};", text)

        variables = _map_text({**options, "messages": _checked_messages(messages)}, hide)
        variables = {**self._named, "tools": None, **variables, "add_generation_prompt": add_generation_prompt}
        text = render_template(self.chat_template, variables, self._origin)
        if not hidden:
            return self.encode(text, add_bos=False)
        with self._lock:
            literal, aliases, originals = self._literal
        spellings = list(hidden)
        text = self._spellings.sub(lambda match: aliases[match[0]], text)
        text = re.sub(rf"{nonce}([0-9]+);", lambda match: spellings[int(match[1])], text)
        return [originals.get(index, index) for index in literal.encode(text, add_special_tokens=False).ids]

    @functools.cached_property
    def _spellings(self) -> re.Pattern[str]:
        longest_first = sorted((token.content for token in self._specials.values()), key=len, reverse=True)
        return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    @functools.cached_property
    def _literal(self) -> tuple[Any, dict[str, str], dict[Any, int]]:
        """A copy that reads the special tokens' spellings as text, and knows each token under a secret alias."""
        import tokenizers

        literal, secret = tokenizers.Tokenizer.from_str(self.core.to_str()), secrets.token_hex(8)
        literal.encode_special_tokens = True
        aliases = {token.content: f"<{secret}{index}>" for index, token in self._specials.items()}
        literal.add_tokens(
            [
                tokenizers.AddedToken(
                    aliases[token.content], lstrip=token.lstrip, rstrip=token.rstrip, normalized=False
                )
                for token in self._specials.values()
            ]
        )
        return literal, aliases, {literal.token_to_id(aliases[token.content]): i for i, token in self._specials.items()}
