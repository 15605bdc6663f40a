"""Examples from a file of JSON Lines."""

import codecs
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from gpuffn.errors import ArgumentTypeError, FileError, MissingFileError

Examples = Iterable[Mapping[str, object]] | str | os.PathLike[str]


def _lines(path: Path) -> Iterator[tuple[str, object]]:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise MissingFileError(f"{path} cannot be read: {error.strerror}") from error
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise FileError(f"{path} is in UTF-16. Save it as UTF-8.")
    for number, line in enumerate(data.splitlines(), 1):  # as bytes, since text also breaks at what a string may hold
        name = f"{path}, line {number}"
        try:
            if text := line.decode("utf-8-sig").strip():
                yield name, json.loads(text)
        except UnicodeError as error:
            raise FileError(f"{name} is not UTF-8. Save the file as that.") from error
        except (ValueError, RecursionError) as error:
            reason = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            raise FileError(f"{name} must be one whole JSON object, as each line of JSON Lines is: {reason}") from error


def named_rows(name: str, examples: Examples) -> Iterator[tuple[str, object]]:
    """Each example, after the words by which an error names it."""
    if isinstance(examples, str | os.PathLike):
        return _lines(Path(examples).expanduser())
    if isinstance(examples, Mapping) or not isinstance(examples, Iterable):
        raise ArgumentTypeError(f"{name} must be a list of dicts, or the path of a file, got {type(examples).__name__}")
    return ((f"{name}[{index}]", row) for index, row in enumerate(examples))
