"""Reading a whole data set. Memory holds its tokens, and only one row at a time."""

import hashlib
import warnings
from collections.abc import Sized
from typing import NamedTuple

from gpuffn.errors import ArgumentError, Error, too_long
from gpuffn.llm.prompts import Prompts
from gpuffn.progress import progress_bar
from gpuffn.training.examples import ExampleReader
from gpuffn.training.files import Examples, named_rows
from gpuffn.training.rows import Paragraph, is_empty
from gpuffn.training.settings import Settings
from gpuffn.training.turns import Example, Tokens

_MOST_KEYS_NAMED = 20


class DataSet(NamedTuple):
    examples: list[Example]
    digest: str
    """A hash of the rows and of the user's choices for reading them. It does not depend on how they become tokens."""


def _fitted(example: Example, limit: int, truncate: bool) -> Example:
    longest = max(len(each.ids) for each in example)
    if longest > limit and not truncate:
        raise too_long(f"an example must fit {limit} tokens, got {longest}. Shorten it, or let truncate drop its end.")
    # The copies let go of the ends that are dropped.
    kept = [Tokens(ids[:limit].copy(), learned[:limit].copy()) for ids, learned in example if learned[:limit].any()]
    if not kept:
        raise too_long(f"nothing is left to learn in its first {limit} tokens")
    return kept


class _Reading:
    def __init__(self, prompts: Prompts, settings: Settings) -> None:
        self._settings = settings
        self._vocabulary = prompts.plan.decoder.vocabulary
        self._reader = ExampleReader(prompts, settings.formatted, settings.truncate)
        self._cut: list[str] = []
        self._first_quote: str | None = None
        self.limit = min(prompts.context, prompts.plan.decoder.longest_packed, settings.max_length or prompts.context)
        self.examples: list[Example] = []

    def add(self, place: str, row: object) -> None:
        if isinstance(row, Paragraph):
            wanted = self._settings.max_length or max(2, self._settings.pack_tokens)
            examples = self._reader.read_paragraph(row, min(self.limit, wanted))
        else:
            examples = [self._reader.read(row)]
        for example in examples:
            highest = max(each.ids.max() for each in example)
            if highest >= self._vocabulary:
                raise ArgumentError(f"it has the token {highest}, which the model lacks")
            self.examples.append(_fitted(example, self.limit, self._settings.truncate))
            if any(len(each.ids) > self.limit for each in example):
                self._cut.append(place)
        if self._reader.quoted_tokens and not self._first_quote:
            self._first_quote = place

    def notices(self, name: str) -> list[str]:
        """What was not learned as the rows have it."""
        notices = []
        if keys := sorted(self._reader.unused_keys):
            named = ", ".join(f"{key!r:.60}" for key in keys[:_MOST_KEYS_NAMED])
            more = " and more" if len(keys) > _MOST_KEYS_NAMED else ""
            notices.append(f"These keys of {name} were not used: {named}{more}")
        if self._first_quote:
            notices.append(
                f"{self._first_quote} spells a special token, which is learned as ordinary text. "
                "If you wrote the model's markup by hand, pass formatted=True or --formatted."
            )
        if self._cut:
            notices.append(
                f"{len(self._cut)} of {len(self.examples)} examples were cut to {self.limit} tokens, first {self._cut[0]}"
            )
        return notices


def read_examples(name: str, given: Examples, prompts: Prompts, settings: Settings, progress: bool) -> DataSet:
    rows = named_rows(name, given)
    reading = _Reading(prompts, settings)
    digest = hashlib.sha256(ascii((reading.limit, settings.formatted)).encode())
    total = len(given) if isinstance(given, Sized) and not isinstance(given, str) else None
    with progress_bar("Reading", total, progress) as advance:
        for place, row in rows:
            advance(1)
            if is_empty(row):
                continue
            try:
                reading.add(place, row)
            except Error as error:
                raise type(error)(f"{place}: {error}") from error
            digest.update(ascii(row).encode())
    if not reading.examples:
        raise ArgumentError(f"{name} must have at least one example, got none")
    for notice in reading.notices(name):
        warnings.warn(notice, stacklevel=1)
    return DataSet(reading.examples, digest.hexdigest())
