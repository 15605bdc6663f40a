"""Grammars for llguidance, in its Lark syntax: the parts from which the others are made."""

import json
import re
from collections.abc import Mapping, Sequence

from gpuffn.errors import ArgumentError
from gpuffn.text.forms import JSON, Thinking
from gpuffn.text.schemas import Schema

# With free white space a small model can write nothing else until its tokens run out.
_LAYOUT = {"whitespace_flexible": False, "item_separator": JSON.separator, "key_separator": ": "}
_GAP = r"/[ \n]{1,4}/?"


class Grammar:
    """Each method gives an expression, and adds the rules that it needs."""

    def __init__(self, markers: Mapping[str, int]) -> None:
        """`markers` has those that are tokens. The others are spelled."""
        self._markers = markers
        self._rules = [r"ANY: /(.|\n)*/"]
        self._names: dict[tuple[str, str, str], str] = {}
        self._count = 0
        spellings = "|".join(map(re.escape, sorted(markers, key=len, reverse=True)))
        self._split = re.compile(f"({spellings or '(?!)'})").split

    def text_of(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules])

    def new_name(self, prefix: str = "rule") -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def define(self, name: str, body: str) -> None:
        self._rules.append(f"{name}: {body}")

    def rule(self, body: str, prefix: str = "rule", attributes: str = "") -> str:
        """A prefix in capitals makes it one lexeme."""
        key = body, prefix, attributes
        if key not in self._names:
            self._names[key] = self.new_name(prefix)
            self.define(self._names[key] + attributes, body)
        return self._names[key]

    def either(self, bodies: Sequence[str]) -> str:
        return self.rule(" | ".join(body.strip() or '""' for body in bodies))

    def literal(self, text: str) -> str:
        parts = filter(None, self._split(text))
        return " ".join(f"<[{self._markers[part]}]>" if part in self._markers else spelled(part) for part in parts)

    def starts_with_token(self, text: str) -> bool:
        return text.startswith(tuple(self._markers))

    def until(self, end: str) -> str:
        """Any text, and then `end`."""
        if self.starts_with_token(end):
            return f"{self.rule('ANY')} {self.literal(end)}"
        head = next(filter(None, self._split(end)))
        return f"{self.rule(f'ANY {spelled(head)}', attributes='[lazy]')} {self.literal(end[len(head) :])}"

    def json(self, schema: Schema, lenient: bool = False) -> str:
        """`lenient` passes over the keywords that llguidance cannot follow."""
        try:
            options = {**_LAYOUT, **schema.get("x-guidance", {}), "lenient": lenient}
            return self.rule(f"%json {json.dumps({**schema, 'x-guidance': options}, allow_nan=False)}")
        except (ValueError, TypeError, RecursionError) as error:
            raise ArgumentError(f"schema must be a JSON schema: {error}") from error

    def thinking(self, form: Thinking, is_open: bool) -> str:
        rest = f"{self.until(form.close.strip())} {_GAP}"
        return rest if is_open else self.either([f"{self.literal(form.open.strip())} {rest}", ""])


def spelled(text: str) -> str:
    """An expression for exactly this text, in which no marker is a token."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def matching(pattern: str) -> str:
    """An expression for one of Python's patterns that has nothing which Rust's lack."""
    return "/" + pattern.replace("/", r"\/") + "/"
