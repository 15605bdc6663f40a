"""A call's arguments in the types of its tool's schema."""

import json
import re
from collections.abc import Sequence
from typing import Any, Self

import regex

from gpuffn.text import schemas
from gpuffn.text.schemas import Judge, Schema

MALFORMED = (ValueError, TypeError, LookupError, AttributeError, SyntaxError, RecursionError, MemoryError)
"""A text that does not parse raises one of these."""
STRING = r'"(?:\\.|[^"\\])*"'
_SLIPS = re.compile(
    rf"{STRING}|'(?P<quoted>(?:\\.|[^'\\])*)'|\b(?P<word>True|False|None)\b|(?P<comma>,(?=\s*[]}}]))", re.DOTALL
)
_PYTHONS_WORDS = {"True": "true", "False": "false", "None": "null"}


class Untyped(str):
    """A value from a syntax that has only text."""


class _Decimal(float):
    """A number that remembers how it was written, since `1.10` may be meant as a version."""

    spelling: str

    def __new__(cls, spelling: str) -> Self:
        number = super().__new__(cls, spelling)
        number.spelling = spelling
        return number


def _mended(slip: re.Match[str]) -> str:
    if slip["quoted"] is not None:
        quotes = {"\\'": "'", '"': '\\"'}
        return '"' + re.sub(r'\\.|"', lambda match: quotes.get(match[0], match[0]), slip["quoted"]) + '"'
    return "" if slip["comma"] else _PYTHONS_WORDS.get(slip["word"], slip[0])


def loose_json(text: str) -> Any:
    """JSON as models write it: with line breaks in strings, a comma at the end, or Python's quotes and words."""
    if not text.lstrip().startswith("'"):  # A string by itself in such quotes is as likely meant with them.
        text = _SLIPS.sub(_mended, text)
    return json.loads(text, strict=False, parse_float=_Decimal)


class _Typing:
    def __init__(self, judge: Judge, is_enforced: bool) -> None:
        self._judge = judge
        self._is_enforced = is_enforced

    def _from_text(self, text: str, options: Sequence[Schema]) -> Any:
        """The value that a text spells, if it has a type that the schemas allow. Otherwise it stays text."""
        types = schemas.types_of(options)
        if not options or any(text in schemas.choices_of(each) for each in options):
            return text
        if schemas.is_any_text(options):
            # OpenAPI's `nullable` is no keyword of JSON Schema, so an enforced call must do without it.
            may_be_null = self._judge.fits(None, {"anyOf": list(options)}) if self._is_enforced else "null" in types
            return None if may_be_null and text.strip() in ("null", "None") else text
        is_word = types and text.strip().lower() in ("true", "false", "null", "none")
        try:
            value = loose_json(text.strip().lower().replace("none", "null") if is_word else text)
        except MALFORMED:
            return text
        kind = schemas.type_of(value)
        if kind == "string" and not self._is_enforced and self._judge.fits(text, {"anyOf": list(options)}):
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
            return {key: self.value(member, _member_schemas(options, key)) for key, member in value.items()}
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


def _member_schemas(options: Sequence[Schema], key: str) -> list[Any]:
    try:
        return [found for each in options for found in schemas.member_schemas(each, key)]
    except (ValueError, TimeoutError, regex.error):  # A damaged pattern says nothing about the member's type.
        return []


def _has_untyped(value: object) -> bool:
    return isinstance(value, dict) and any(isinstance(member, Untyped) for member in value.values())


def typed(value: Any, judge: Judge, is_enforced: bool = False) -> Any:
    """`value` in types that the judge's schema allows, where it spells those. Any other is left for the tool to judge.

    With `is_enforced`, a grammar has written the call. That puts a string in quotes if its schema has any other keyword.
    """
    changed = _Typing(judge, is_enforced).value(value, [judge.root])
    # 3.0 is equal to 3, so only a change of meaning is taken back.
    was_right = changed != value and not _has_untyped(value) and judge.fits(value, judge.root)
    plain = json.dumps(value if was_right else changed, allow_nan=False, ensure_ascii=False)
    return json.loads(plain.encode())  # What JSON cannot carry is malformed too.
