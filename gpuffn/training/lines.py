"""A text file, a line at a time."""

import io
from collections.abc import Generator
from typing import NamedTuple

from gpuffn.errors import FileError

_LONGEST_PIECE = 1 << 16


class Line(NamedTuple):
    """A line with its line break, or a piece of a very long one. A whole data set may be on one line."""

    number: int
    text: str


def _check(text: str, name: str, number: int) -> None:
    try:
        text.encode()
    except UnicodeError:
        raise FileError(f"{name}, line {number} is not UTF-8. Save the file as that.") from None
    if "\0" in text:
        raise FileError(f"{name}, line {number} has a NUL byte, so it is not UTF-8 text. Save the file as that.")


def read_lines(file: io.BufferedReader, name: str) -> Generator[Line, None, None]:
    number = 1
    # Bad bytes are carried along as surrogates, so that the error can name their line.
    with io.TextIOWrapper(file, encoding="utf-8-sig", errors="surrogateescape") as decoded:
        while text := decoded.readline(_LONGEST_PIECE):
            _check(text, name, number)
            yield Line(number, text)
            if text.endswith("\n"):
                number += 1
