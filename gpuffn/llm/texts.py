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
    """The pooling leaves out the tokens before this position."""
    second_text: int
    """The tokens have type 1 from this position on."""


def text_list(name: str, texts: object) -> list[str]:
    if isinstance(texts, str | bytes | Mapping) or not isinstance(texts, Iterable):
        raise ArgumentTypeError(f"{name} must be a list of texts, got {type(texts).__name__}")
    return [checks.text(f"{name}[{index}]", text) for index, text in enumerate(texts)]


def _kept_lengths(first: int, second: int, room: int) -> tuple[int, int]:
    """Return how many tokens each text of a pair keeps. The longer gives way first, as in `tokenizers`."""
    shorter = min(first, second, room // 2)
    longer = min(max(first, second), room - shorter)
    return (longer, shorter) if first > second else (shorter, longer)


class Texts:
    def __init__(self, tokenizer: Tokenizer, pooling: Pooling, context: int, vocabulary: int, types: int) -> None:
        self._tokenizer = tokenizer
        self._pooling = pooling
        self._context = context
        self._vocabulary = vocabulary
        self._has_types = types > 1 and tokenizer.closing.second_type > 0

    def _prompt(self, name: str | None) -> str:
        if name is None:
            name = self._pooling.default_prompt
        if name is None:
            return ""
        # sentence-transformers gives every model these two prompts.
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
        """Return the room that is left beside `frame` special tokens. Refuse `tokens` that cannot be made to fit."""
        can_truncate = truncate and frame < self._context
        if tokens + frame > self._context and not can_truncate:
            raise self._refusal(name, tokens + frame)
        return self._context - frame

    def _text(self, name: str, ids: list[int], first_pooled: int, second_text: int) -> Text:
        if not ids:
            raise ArgumentError(f"{name} must have at least one token, got none")
        if max(ids) >= self._vocabulary:
            raise FileError(f"{name} has the token {max(ids)}, and the model has only {self._vocabulary}")
        return Text(np.array(ids, np.uint32), min(first_pooled, len(ids) - 1), second_text)

    def singles(self, texts: list[str], prompt_name: str | None, truncate: bool) -> list[Text]:
        prompt = self._prompt(prompt_name)
        opening = self._tokenizer.opening
        last = self._tokenizer.closing.last
        first_pooled = 0
        if prompt and not self._pooling.include_prompt:
            first_pooled = len(opening) + len(self._ids("prompt", prompt, truncate))
        prepared = []
        for index, text in enumerate(texts):
            name = f"texts[{index}]"
            ids = self._ids(name, prompt + text, truncate)
            room = self._room(name, len(ids), len(opening) + len(last), truncate)
            prepared.append(self._text(name, [*opening, *ids[:room], *last], first_pooled, second_text=self._context))
        return prepared

    def pairs(self, query: str, documents: list[str], truncate: bool) -> list[Text]:
        opening = self._tokenizer.opening
        last, between, _ = self._tokenizer.closing
        first = self._ids("query", self._prompt(None) + query, truncate)
        prepared = []
        for index, document in enumerate(documents):
            name = f"documents[{index}] with the query"
            second = self._ids(name, document, truncate)
            room = self._room(name, len(first) + len(second), len(opening) + len(between) + len(last), truncate)
            first_kept, second_kept = _kept_lengths(len(first), len(second), room)
            start = [*opening, *first[:first_kept], *between]
            second_text = len(start) if self._has_types else self._context
            ids = [*start, *second[:second_kept], *last]
            prepared.append(self._text(name, ids, first_pooled=0, second_text=second_text))
        return prepared
