"""The rows of a JSON file: objects one after another, as in JSON Lines, or in one array."""

import itertools
import json
import re
from collections.abc import Iterator

from gpuffn.errors import FileError
from gpuffn.training.lines import Line

# Files that were joined end to end have byte order marks between their rows.
_SPACE = re.compile(r"[\s\ufeff]*")
_LONGEST_LITERAL = len("-Infinity")


def _object(pairs: list[tuple[str, object]]) -> dict[str, object]:
    values: dict[str, object] = {}
    for key, value in pairs:
        if key in values and values[key] != value:
            raise ValueError(f"it has two values for {key!r:.60}")
        values[key] = value
    return values


_DECODER = json.JSONDecoder(object_pairs_hook=_object)


class _Cursor:
    """A place in the file. Only the text of the value at that place is in memory."""

    def __init__(self, lines: Iterator[Line]) -> None:
        self._lines = lines
        self._text = ""
        self._index = 0
        self.line = 1

    def _read_more(self) -> bool:
        """It doubles the text that is waiting, so that a long value is parsed only a few times."""
        waiting = self._text[self._index :]
        pieces = [waiting]
        added = 0
        for line in self._lines:
            pieces.append(line.text)
            added += len(line.text)
            if added > len(waiting):
                break
        self._text = "".join(pieces)
        self._index = 0
        return added > 0

    def _move_to(self, index: int) -> None:
        self.line += self._text.count("\n", self._index, index)
        self._index = index

    def peek(self) -> str:
        """The next character that is not a space, or nothing at the end of the file."""
        while True:
            space = _SPACE.match(self._text, self._index)
            assert space
            self._move_to(space.end())
            if self._index < len(self._text) or not self._read_more():
                return self._text[self._index : self._index + 1]

    def take(self, character: str) -> bool:
        is_next = self.peek() == character
        if is_next:
            self._move_to(self._index + 1)
        return is_next

    def value(self, place: str) -> object:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._index)
            except json.JSONDecodeError as error:
                is_near_the_end = len(self._text) - error.pos <= _LONGEST_LITERAL
                may_be_cut = is_near_the_end or error.msg.startswith("Unterminated string")
                before = self._text[max(self._index, error.pos - 30) : error.pos]
                if may_be_cut and self._read_more():
                    continue
                reason = error.msg.removesuffix(" at") + (f" after {before!r}" if before else "")
                raise FileError(f"{place} must be one whole JSON object: {reason}") from error
            except (ValueError, RecursionError) as error:
                raise FileError(f"{place} must be one whole JSON object: {error}") from error
            self._move_to(end)
            return value


def _array_rows(cursor: _Cursor, name: str) -> Iterator[tuple[str, object]]:
    for number in itertools.count(1):
        if cursor.take("]"):
            return
        if not cursor.peek():
            raise FileError(f"{name} ends before the ] that closes its array, so part of it may be missing")
        place = f"{name}, line {cursor.line}, example {number}"
        yield place, cursor.value(place)
        if not cursor.take(",") and cursor.peek() not in ("]", ""):
            raise FileError(f"{place} must be followed by a comma or ], got {cursor.peek()!r}")


def json_rows(lines: Iterator[Line], name: str) -> Iterator[tuple[str, object]]:
    cursor = _Cursor(lines)
    while cursor.take("["):
        yield from _array_rows(cursor, name)
    while cursor.peek():
        place = f"{name}, line {cursor.line}"
        yield place, cursor.value(place)
