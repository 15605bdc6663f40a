"""Text to token ids and back, on the `tokenizers` library."""

import functools
import itertools
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from gpuffn import checks
from gpuffn.errors import ArgumentError, ArgumentTypeError, too_long
from gpuffn.text.chat import ChatTemplate, Templates
from gpuffn.text.markers import Markers
from gpuffn.text.messages import Message, Messages, checked_messages
from gpuffn.text.tools import checked_tools

_LEAD_TOKENS = 8
_PIECE = 1 << 14
"""The characters that are encoded at once to measure a text. The library needs some 250 bytes for each."""
_DISTURBED = 128
"""More than the tokens by which cutting a text can change its end. A long word may be one token, and its start 100."""
_MOST_CHARACTERS_A_TOKEN = 64
_ALWAYS_READ = 1 << 19
_MARKUP = re.compile(r"(?=.*[^\w\s]).{3,}", re.DOTALL)


def token_ids(name: str, value: object, vocabulary: int = 2**32) -> list[int]:
    ids = checks.array(name, value)
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise ArgumentTypeError(f"{name} must be a flat list of token ids, got {ids.dtype} of shape {ids.shape}")
    if ids.size and not 0 <= ids.min() <= ids.max() < vocabulary:
        raise ArgumentError(f"{name} must hold token ids from 0 to {vocabulary - 1}, got {ids.min()} to {ids.max()}")
    return list(ids.tolist())


def far_too_long(name: str, context: int) -> ArgumentError:
    return too_long(
        f"{name} must fit the context of {context} tokens, got more. Shorten it, or load the model with a longer context."
    )


class Closing(NamedTuple):
    """The special tokens that follow a text, as BERT's [SEP] does."""

    last: tuple[int, ...] = ()
    between: tuple[int, ...] = ()
    """The two texts of a pair."""
    second_type: int = 0
    """The token type of a pair's second text."""


class Tokenizer:
    """Turns text into a model's token ids, and back. Get one from `model.tokenizer` or `gf.load_tokenizer`."""

    def __init__(
        self,
        core: Any,
        origin: str,
        named: Mapping[str, str],
        add_bos: bool,
        templates: Templates,
        end_spellings: Collection[str] = (),
        adds_space: bool = False,
        closing: Closing = Closing(),  # noqa: B008 (immutable)
    ) -> None:
        """With `adds_space`, a text that starts with a space gets another, as in SentencePiece."""
        self.core, self.chat_template, self._added = core, templates.chat, core.get_added_tokens_decoder()
        self.template = ChatTemplate(templates, origin, named, [token.content for token in self._added.values()])
        self._adds_space = adds_space
        self.bos_id: int | None = core.token_to_id(named.get("bos_token", ""))
        self.eos_id: int | None = core.token_to_id(named.get("eos_token", ""))
        self.opening: tuple[int, ...] = (self.bos_id,) if add_bos and self.bos_id is not None else ()
        self.closing, self.named_tokens = closing, named
        self.special_spellings: dict[int, str] = {
            index: token.content for index, token in self._added.items() if token.special
        }
        spelled = {index for index, spelling in self.special_spellings.items() if spelling in end_spellings}
        self.end_ids = frozenset(spelled | ({self.eos_id} if self.eos_id is not None else set()))

    def _ids(self, core: Any, text: str) -> list[int]:
        space = " " if self._adds_space and text.startswith((" ", "▁")) else ""
        # Unlike `encode`, this lets other threads run meanwhile.
        return list(core.encode_batch_fast([space + text], add_special_tokens=False)[0].ids)

    def _reach(self, core: Any, text: str, tokens: int) -> int:
        if len(text) <= max(_PIECE, tokens):
            return len(text)
        most = min(len(text), max(_ALWAYS_READ, _MOST_CHARACTERS_A_TOKEN * tokens))
        counted = 0
        for start in range(0, most, _PIECE):
            if counted > tokens:
                return start
            counted += max(0, len(self._ids(core, text[start : start + _PIECE])) - _DISTURBED)
        return most

    def start_of(self, text: str, tokens: int) -> str:
        """The start of a text, with at least that many of its tokens. If it is not all, the text is too long for that.

        The time and memory follow from `tokens`, however long the text is.
        """
        return text[: self._reach(self.core, text, tokens)]

    def encode(
        self, text: str, pair: str | None = None, *, add_bos: bool = True, add_eos: bool | None = None
    ) -> list[int]:
        """Token ids, with one BOS and a closing token where the model has them. `add_eos` defaults to `add_bos`.

        A special token's spelling becomes that token. `pair` is a second text, as a reranker takes one.
        """
        ids = self._ids(self.core, checks.text("text", text))
        if add_bos and ids[:1] != [self.bos_id]:
            ids[:0] = self.opening
        if pair is not None:
            ids += [*self.closing.between, *self._ids(self.core, checks.text("pair", pair))]
        return ids + list(self.closing.last) if (add_bos if add_eos is None else add_eos) else ids

    def encode_after(self, ids: Sequence[int], text: str) -> list[int]:
        """The ids of `text` where it follows `ids`. Encoded alone, it might get a space in front."""
        checks.text("text", text)
        for lead in (self.text_of(list(ids[-_LEAD_TOKENS:]), skip_special_tokens=False), "\n", "0"):
            before = self.ids_of(lead)
            together = self.ids_of(lead + text)
            if before and together[: len(before)] == before:  # No token reaches across.
                return together[len(before) :]
        return self.ids_of(text)

    def decode(self, ids: Sequence[int], *, skip_special_tokens: bool = True) -> str:
        """The text of some ids."""
        return self.text_of(token_ids("ids", ids), skip_special_tokens)

    def text_of(self, ids: list[int], skip_special_tokens: bool = True) -> str:
        """`decode` without its checks."""
        if not self._misread.keys().isdisjoint(ids):
            runs = itertools.groupby(ids, self._misread.__contains__)
            return "".join(
                "".join(self._misread[index] for index in run)
                if is_misread
                else self.text_of(list(run), skip_special_tokens)
                for is_misread, run in runs
            )
        if self._byte_ids:  # the library would replace a whole run of byte tokens for one bad byte
            kept = [index for index in ids if not (skip_special_tokens and index in self.special_spellings)]
            ids = []
            for are_bytes, run in itertools.groupby(kept, self._bytes.__contains__):
                ids += self._mended(run) if are_bytes else run  # noqa: B031 (only one branch runs)
        return str(self.core.decode(ids, skip_special_tokens=skip_special_tokens))

    def bytes_of(self, token: int) -> bytes:
        """What one token stands for, which may be only part of a character."""
        if token in self._added or token in self._bytes:
            return self._added[token].content.encode() if token in self._added else bytes([self._bytes[token]])
        piece: str = self.core.id_to_token(token) or ""
        return (
            bytes(map(self._alphabet.__getitem__, piece))
            if self._alphabet.keys() >= set(piece)
            else piece.replace("▁", " ").encode()
        )

    @functools.cached_property
    def _alphabet(self) -> dict[str, int]:
        """A byte-level vocabulary writes the bytes that do not print with the characters from 256 on."""
        if (space := self.core.token_to_id("Ġ")) is None or self.core.decode([space]) != " ":
            return {}
        unprintable = [*range(33), *range(127, 161), 173]
        return {chr(256 + unprintable.index(byte) if byte in unprintable else byte): byte for byte in range(256)}

    @functools.cached_property
    def _misread(self) -> dict[int, str]:
        """Added tokens such as "ü", which a byte-level decoder takes for the byte that it writes so."""
        plain = {index: token.content for index, token in self._added.items() if not token.special}
        return {index: text for index, text in plain.items() if "\ufffd" in self.core.decode([index])}

    def _mended(self, ids: Iterable[int]) -> list[int]:
        text = bytes(self._bytes[index] for index in ids).decode(errors="replace")
        return [self._byte_ids[byte] for byte in text.encode()]

    @functools.cached_property
    def _byte_ids(self) -> list[int]:
        """The token of each byte, where the vocabulary falls back on those."""
        ids = [self.core.token_to_id(f"<0x{byte:02X}>") for byte in range(256)]
        return ids if None not in ids[0x80:] and self.core.decode([ids[0xC3], ids[0xA9]]) == "é" else []

    @functools.cached_property
    def _bytes(self) -> dict[int, int]:
        return {index: byte for byte, index in enumerate(self._byte_ids)}

    def encode_chat(
        self,
        messages: Messages,
        *,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        **options: object,
    ) -> list[int]:
        """The ids of a conversation, by the model's template. A marker's spelling in a message stays text.

        They end with the start of the assistant's turn or, with `continue_final_message`, within the last message.
        """
        if add_generation_prompt is not None:
            options["add_generation_prompt"] = add_generation_prompt
        options["continue_final_message"] = continue_final_message
        return self.ids_of(self.chat_text(checked_messages(messages), options, refuses_loss=False))

    def chat_text(self, messages: Messages, variables: Mapping[str, Any], refuses_loss: bool = True) -> str:
        """The prompt for checked messages, with stand-ins for the markers that they spell. `ids_of` encodes it."""
        variables = dict(variables)
        continues = bool(variables.pop("continue_final_message", False))
        if variables.setdefault("add_generation_prompt", not continues) and continues:
            raise ArgumentError("continue_final_message needs no generation prompt, got add_generation_prompt")
        if variables.get("tools"):
            variables["tools"] = [tool.as_dict() for tool in checked_tools(variables["tools"]).values()]
        try:
            shown = [self._hidden(message) for message in messages]
            variables = self.markers.hidden(variables)
        except RecursionError:
            raise ArgumentError("messages and template options are nested too deeply") from None
        return self.template.render(shown, variables, continues, refuses_loss)

    def _hidden(self, message: Mapping[str, Any]) -> Message:
        """Templates look for the thinking in an assistant's content, unless it is given apart. So its tags stay there."""
        kept = self._thinking_tags if message["role"] == "assistant" and "reasoning_content" not in message else set()
        form = self.template.thinking
        if form and not form.is_within(message["content"]):  # The template would drop all that comes before the tag.
            kept = kept - {form.close.strip()}
        hidden: Message = self.markers.hidden({**message, "content": ""})
        return hidden | {"content": self.markers.hidden(message["content"], kept)}

    def ids_of(self, text: str, most: int | None = None) -> list[int]:
        """The ids of a text with stand-ins. One that is far over `most` tokens is refused without being encoded."""
        core, text, originals = self.markers.for_encoding(text)
        if most is not None and self._reach(core, text, most) < len(text):
            raise far_too_long("prompt", most)
        ids = self._ids(core, text)
        return [originals.get(index, index) for index in ids] if originals else ids

    @functools.cached_property
    def markers(self) -> Markers:
        """The special tokens, and the other added ones that the template writes."""
        plain = {i: token for i, token in self._added.items() if not token.special and _MARKUP.fullmatch(token.content)}
        markup = self.template.turn_markup() if plain else ""
        written = {index: token for index, token in plain.items() if token.content in markup}
        return Markers(self.core, {index: token for index, token in self._added.items() if token.special} | written)

    @functools.cached_property
    def _thinking_tags(self) -> set[str]:
        return {
            token.content for token in self._added.values() if not token.special and "think" in token.content.lower()
        }

    @functools.cached_property
    def reply_markers(self) -> dict[str, int]:
        """The tokens that mark the parts of a reply, by their spellings."""
        markup = self.template.reply_markup()
        return {
            each.content: i
            for i, each in self._added.items()
            if _MARKUP.fullmatch(each.content) and each.content in markup
        }

    @functools.cached_property
    def unseen_markers(self) -> list[str]:
        """Those of a reply's markers that are special tokens. Where one marks nothing, it is left out."""
        return [spelling for spelling, token in self.reply_markers.items() if token in self.special_spellings]
