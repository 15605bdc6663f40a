"""The parts of a reply, from transformers' `response_template` or from a form in forms.py."""

import json
import math
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import regex

from gpuffn.errors import FileError

Kind = Literal["text", "reasoning", "call"]
Pattern = regex.Pattern[str]
SECONDS = 2.0
"""For one search. A pattern may come with the model, and is not trusted."""
_KINDS: dict[str, Kind] = {
    "tool_calls": "call",
    "reasoning_content": "reasoning",
    "reasoning": "reasoning",
    "thinking": "reasoning",
}
_CONTENTS = {"text", "int", "float", "bool", "json", "xml-inline", "kv-lines", "python-call-list", "tags"}
_KEYS = {"open", "open_pattern", "close", "close_pattern", "content", "content_args", "repeats", "join", "optional"}
_KEYS |= {"transform", "transform_each"}


class Field(NamedTuple):
    kind: Kind
    open: Pattern | None
    """None for the field that has whatever no other has."""
    close: Pattern | None
    spec: Mapping[str, Any]

    @property
    def options(self) -> Mapping[str, Any]:
        return self.spec.get("content_args", {})  # type: ignore[no-any-return]


def compiled(pattern: str, flags: int = regex.DOTALL) -> Pattern:
    # The library unrolls a counted repeat, in time and memory that no timeout bounds.
    of_groups = math.prod(max(1, int(count)) for count in regex.findall(r"[)}\s]\{(\d+)", pattern))
    of_characters = sum(int(count) for count in regex.findall(r"[^)}\s]\{(\d+)", pattern))
    if len(pattern) > 4096 or of_groups * max(1, of_characters) > 10_000:
        raise ValueError(f"the pattern {pattern!r:.60} is too large")
    return regex.compile(pattern, flags)


def delimiter(spec: Mapping[str, Any], key: str) -> Pattern | None:
    """It is given under `key` as text or a list of texts, or as a pattern under `key` + "_pattern"."""
    if key not in spec:
        return compiled(spec[f"{key}_pattern"]) if f"{key}_pattern" in spec else None
    texts = [spec[key]] if isinstance(spec[key], str) else sorted(spec[key], key=len, reverse=True)
    return compiled("|".join(regex.escape(text, literal_spaces=True) for text in texts))


def read_fields(specs: Mapping[str, Mapping[str, Any]]) -> list[Field]:
    """A field whose name is not known counts as text, so that nothing is lost."""
    fields = []
    for name, spec in specs.items():
        if unknown := (spec.keys() - _KEYS) | ({spec.get("content", "text")} - _CONTENTS):
            raise ValueError(f"{name} has {', '.join(sorted(unknown))}, which is not implemented")
        field = Field(_KINDS.get(name, "text"), delimiter(spec, "open"), delimiter(spec, "close"), spec)
        if field.kind == "call" and not field.open:
            raise ValueError(f"{name} has nothing that opens it")
        compiled(field.options.get("tag_pattern", ""))
        fields.append(field)
    return fields


def read_response_template(text: str, origin: str) -> tuple[list[Field], Pattern | None]:
    """Its fields, and the pattern after whose last match in a prompt the reply begins."""
    try:
        if (template := json.loads(text)).get("version", 1) != 1:
            raise ValueError(f"version {template['version']} is not implemented")
        return read_fields(template["fields"]), delimiter(template, "start_anchor")
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError, regex.error) as error:
        raise FileError(f"{origin}: its response_template cannot be followed: {error}") from error
