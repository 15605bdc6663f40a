"""JSON on the wire. Python runs no other thread during one call of its encoder, so those calls are kept short."""

import json
import sys
from collections.abc import Iterator
from typing import Any

Json = dict[str, Any]
_ENCODER = json.JSONEncoder(allow_nan=False, separators=(",", ":"), check_circular=False, default=list)


def _parts(value: object) -> Iterator[str]:
    if isinstance(value, dict):
        yield "{"
        for index, (key, member) in enumerate(value.items()):
            if index:
                yield ","
            yield f"{_ENCODER.encode(key)}:"
            yield from _parts(member)
        yield "}"
    elif isinstance(value, Iterator):
        yield "["
        for index, member in enumerate(value):
            if index:
                yield ","
            yield json_text(member)
        yield "]"
    else:
        yield _ENCODER.encode(value)


def json_text(value: object) -> str:
    """An iterator among the values of a dict or of another iterator is an array, written one member at a time."""
    return "".join(_parts(value))


def short_json_text(value: object) -> str:
    """The same text in one call of the encoder, which is far quicker for a small value."""
    return _ENCODER.encode(value)


def path_of_infinity(value: Any) -> list[str] | None:
    """The keys that lead to a number that no double holds, such as 1e999 or NaN, if there is one."""
    if isinstance(value, int | float):
        return None if abs(value) <= sys.float_info.max else []
    if isinstance(value, dict | list):
        for key, member in value.items() if isinstance(value, dict) else enumerate(value):
            path = path_of_infinity(member)
            if path is not None:
                return [str(key), *path]
    return None
