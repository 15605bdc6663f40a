"""From the texts that an encoder is given to their tokens."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from gpuffn import checks
from gpuffn.checks import Array
from gpuffn.errors import ArgumentError, ArgumentTypeError, FileError, too_long
from gpuffn.io.pooling import Pooling
from gpuffn.text.tokenizer import Tokenizer


class Text(NamedTuple):
    ids: Array
    first_pooled: int
    second_text: int
    """The position from which its tokens have type 1."""


def text_list(name: str, texts: object) -> list[str]:
    if isinstance(texts, str | bytes | Mapping) or not isinstance(texts, Iterable):
        raise ArgumentTypeError(f"{name} must be a list of texts, got {type(texts).__name__}")
    return [checks.text(f"{name}[{index}]", text) for index, text in enumerate(texts)]


def _shares(first: int, second: int, room: int) -> tuple[int, int]:
    """The tokens that each text of a pair keeps. The longer gives way first, as in the `tokenizers` library."""
    shorter = min(first, second, room // 2)
    longer = min(max(first, second), room - shorter)
    return (longer, shorter) if first > second else (shorter, longer)


class Texts:
    def __init__(self, tokenizer: Tokenizer, pooling: Pooling, context: int, vocabulary: int, types: int) -> None:
        self._tokenizer, self._pooling, self._context = tokenizer, pooling, context
        self._vocabulary, self._has_types = vocabulary, types > 1 and tokenizer.closing.second_type > 0

    def _prompt(self, name: str | None) -> str:
        if (name := self._pooling.default_prompt if name is None else name) is None:
            return ""
        # sentence-transformers gives every model these two.
        prompts = {"query": "", "document": "", **self._pooling.prompts}
        return prompts[checks.choice("prompt_name", name, prompts)]

    def _refusal(self, name: str, tokens: int | str) -> ArgumentError:
        return too_long(
            f"{name} must fit the model's {self._context} tokens, got {tokens}. "
            "Split it, or pass truncate=True to drop its end."
        )

    def _ids(self, name: str, text: str, truncate: bool) -> list[int]:
        """Of a text that is far too long, only the start is encoded."""
        start = self._tokenizer.start_of(text, self._context)
        if len(start) < len(text) and not truncate:
            raise self._refusal(name, "more")
        return self._tokenizer.encode(start.lower() if self._pooling.lowercase else start, add_bos=False)

    def _room(self, name: str, tokens: int, frame: int, truncate: bool) -> int:
        if tokens + frame > self._context and not (truncate and frame < self._context):
            raise self._refusal(name, tokens + frame)
        return self._context - frame

    def _text(self, name: str, ids: list[int], first_pooled: int, second_text: int) -> Text:
        if not ids:
            raise ArgumentError(f"{name} must have at least one token, got none")
        if max(ids) >= self._vocabulary:
            raise FileError(f"{name} has the token {max(ids)}, and the model has only {self._vocabulary}")
        return Text(np.array(ids, np.uint32), min(first_pooled, len(ids) - 1), second_text)

    def singles(self, texts: list[str], prompt_name: str | None, truncate: bool) -> list[Text]:
        prompt, opening, last = self._prompt(prompt_name), self._tokenizer.opening, self._tokenizer.closing.last
        skipped = (
            len(opening) + len(self._ids("prompt", prompt, truncate))
            if prompt and not self._pooling.include_prompt
            else 0
        )
        prepared = []
        for index, text in enumerate(texts):
            name = f"texts[{index}]"
            ids = self._ids(name, prompt + text, truncate)
            room = self._room(name, len(ids), len(opening) + len(last), truncate)
            prepared.append(self._text(name, [*opening, *ids[:room], *last], skipped, self._context))
        return prepared

    def pairs(self, query: str, documents: list[str], truncate: bool) -> list[Text]:
        opening, (last, between, _) = self._tokenizer.opening, self._tokenizer.closing
        first = self._ids("query", self._prompt(None) + query, truncate)
        prepared = []
        for index, document in enumerate(documents):
            name = f"documents[{index}] with the query"
            second = self._ids(name, document, truncate)
            room = self._room(name, len(first) + len(second), len(opening) + len(between) + len(last), truncate)
            own, theirs = _shares(len(first), len(second), room)
            start = [*opening, *first[:own], *between]
            second_text = len(start) if self._has_types else self._context
            prepared.append(self._text(name, [*start, *second[:theirs], *last], 0, second_text))
        return prepared
