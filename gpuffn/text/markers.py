"""Keeps a marker's spelling in someone's text apart from the marker itself."""

import functools
import json
import re
import secrets
import threading
from collections.abc import Collection, Mapping
from typing import Any

from gpuffn.text.marked import broken_up

_SECRET = secrets.token_hex(8)
_STAND_IN = re.compile(rf"{_SECRET}([0-9]{{1,10}});")
_ALIAS_SECRET = secrets.token_hex(8)


class Markers:
    """A spelling goes through a template as a stand-in, and becomes plain text only when the prompt is encoded."""

    def __init__(self, core: Any, tokens: Mapping[int, Any]) -> None:
        """`tokens` has the `AddedToken` of each marker, by its id."""
        self._core = core
        self._tokens = tokens
        self._ids = {token.content: index for index, token in tokens.items()}
        self._spellings = re.compile("|".join(map(re.escape, sorted(self._ids, key=len, reverse=True))) or "(?!)")
        self._lock = threading.Lock()

    def hidden(self, value: Any, kept: Collection[str] = ()) -> Any:
        """Text or JSON data, with a stand-in for each spelling that is not among `kept`."""
        if isinstance(value, Mapping):
            return {self.hidden(key, kept): self.hidden(item, kept) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.hidden(item, kept) for item in value]
        if not isinstance(value, str):
            return value
        return self._spellings.sub(lambda match: match[0] if match[0] in kept else self._stand_in(match[0]), value)

    def _stand_in(self, spelling: str) -> str:
        return f"{_SECRET}{self._ids[spelling]};"

    def _alias(self, token: int) -> str:
        return f"<{_ALIAS_SECRET}{token}>"

    def _spelling(self, stand_in: re.Match[str]) -> str:
        token = self._tokens.get(int(stand_in[1]))
        return str(token.content if token else stand_in[0])

    def marked(self, text: str) -> str:
        """A text with stand-ins, as a `TextStream` would give it to a parser."""
        return _STAND_IN.sub(lambda match: broken_up(self._spelling(match)), text)

    def for_encoding(self, text: str) -> tuple[Any, str, Mapping[int, int]]:
        """For a text with stand-ins: the tokenizer to use, what to give it, and the ids to replace afterwards."""
        if _SECRET not in text:
            return self._core, text, {}
        with self._lock:
            literal, originals = self._literal
        text = self._spellings.sub(lambda match: self._alias(self._ids[match[0]]), text)
        return literal, _STAND_IN.sub(self._spelling, text), originals

    @functools.cached_property
    def _literal(self) -> tuple[Any, dict[Any, int]]:
        """A copy that reads the markers' spellings as text, and knows each marker under a secret alias."""
        import tokenizers

        description = json.loads(self._core.to_str())
        for token in description["added_tokens"]:
            token["special"] = token["id"] in self._tokens
        literal = tokenizers.Tokenizer.from_str(json.dumps(description))
        literal.encode_special_tokens = True
        literal.add_tokens(
            [
                tokenizers.AddedToken(self._alias(index), lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)
                for index, token in self._tokens.items()
            ]
        )
        return literal, {literal.token_to_id(self._alias(index)): index for index in self._tokens}
