"""A call's arguments in the types of its tool's schema."""

import ast
import json
import re
from collections.abc import Sequence
from typing import Any, Self

from gpuffn.text import schemas
from gpuffn.text.schemas import Judge, Schema

MALFORMED = (ValueError, TypeError, LookupError, AttributeError, SyntaxError, RecursionError, MemoryError)
"""A text that does not parse raises one of these."""
STRING = r'"(?:\\.|[^"\\])*"'
_STRING_OR_WORD = re.compile(rf"{STRING}|'(?:\\.|[^'\\])*'|\b(?P<word>true|false|null)\b", re.DOTALL)
_PYTHONS_WORDS = {"true": "True", "false": "False", "null": "None"}
_WORDS = {"true": True, "false": False, "null": None, "none": None}


class Untyped(str):
    """A value from a syntax that has only text."""


class _Decimal(float):
    """A number that remembers how it was written, since `1.10` may be meant as a version."""

    spelling: str

    def __new__(cls, spelling: str) -> Self:
        number = super().__new__(cls, spelling)
        number.spelling = spelling
        return number


def loose_json(text: str) -> Any:
    """JSON as models write it: with line breaks in strings, a comma at the end, or Python's quotes and words."""
    try:
        return json.loads(text, strict=False, parse_float=_Decimal)
    except ValueError:
        python = _STRING_OR_WORD.sub(lambda match: _PYTHONS_WORDS.get(match["word"], match[0]), text)
        value = ast.literal_eval(python.strip())
        if not isinstance(value, dict | list):
            raise
        return json.loads(json.dumps(value))


def _spelled_value(text: str) -> Any:
    word = text.strip().lower()
    return _WORDS[word] if word in _WORDS else loose_json(text)


class _Typing:
    def __init__(self, judge: Judge, quotes_text: bool) -> None:
        self._judge = judge
        self._quotes_text = quotes_text

    def _from_text(self, text: str, options: Sequence[Schema]) -> Any:
        """The value that a text spells, if it has a type that the schemas allow. Otherwise it stays text."""
        types = schemas.types_of(options)
        if not options or any(text in schemas.choices_of(each) for each in options):
            return text
        if schemas.is_any_text(options):
            return None if "null" in types and text.strip() in ("null", "None") else text
        try:
            value = _spelled_value(text)
        except MALFORMED:
            return text
        kind = schemas.type_of(value)
        if kind == "string" and not self._quotes_text and self._judge.fits(text, {"anyOf": list(options)}):
            return text  # Its quotation marks are part of it.
        is_number = kind in ("integer", "number") and types & {"integer", "number"}
        return value if kind in types or is_number or not types else text

    def value(self, value: Any, allowed: list[Any]) -> Any:
        """`allowed` has the schemas of which it should fit one."""
        union = {"anyOf": allowed}
        options = schemas.alternatives(union, self._judge.root) if allowed else []
        types = schemas.types_of(options)
        if isinstance(value, Untyped) or (isinstance(value, str) and self._needs_another_type(value, union, types)):
            value = self._from_text(value[:], options)  # The slice is a plain str.
        if isinstance(value, dict):
            return {
                key: self.value(member, [found for each in options for found in schemas.member_schemas(each, key)])
                for key, member in value.items()
            }
        if isinstance(value, list):
            return [
                self.value(item, [found for each in options for found in schemas.item_schemas(each, index)])
                for index, item in enumerate(value)
            ]
        is_number = isinstance(value, int | float)
        if is_number and schemas.is_only_text(options) and self._needs_another_type(value, union, types):
            return value.spelling if isinstance(value, _Decimal) else json.dumps(value)
        is_whole = isinstance(value, float) and value.is_integer()
        return int(value) if is_whole and "integer" in types and "number" not in types else value

    def _needs_another_type(self, value: object, union: Schema, types: set[str]) -> bool:
        return bool(types) and schemas.type_of(value) not in types and not self._judge.fits(value, union)


def _has_untyped(value: object) -> bool:
    return isinstance(value, dict) and any(isinstance(member, Untyped) for member in value.values())


def typed(value: Any, judge: Judge, quotes_text: bool = False) -> Any:
    """`value` in types that the judge's schema allows, where it spells those. Any other is left for the tool to judge.

    With `quotes_text`, a grammar has written as JSON each string of which the schema asks more than to be a string.
    """
    changed = _Typing(judge, quotes_text).value(value, [judge.root])
    # 3.0 is equal to 3, so only a change of meaning is taken back.
    was_right = changed != value and not _has_untyped(value) and judge.fits(value, judge.root)
    plain = json.dumps(value if was_right else changed, allow_nan=False, ensure_ascii=False)
    return json.loads(plain.encode())  # What JSON cannot carry is malformed too.
