"""The value of a field's text, in each of the syntaxes that a `response_template` can name."""

import ast
import json
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

from gpuffn.text.arguments import MALFORMED, STRING, Untyped, loose_json
from gpuffn.text.fields import SECONDS, Field, compiled
from gpuffn.text.marked import unmarked

Options = Mapping[str, Any]
SELF_DELIMITING = ("json", "python-call-list")
_FENCE = re.compile(r"\s*```(?:json)?(.*)```\s*", re.DOTALL)
_BARE_KEY = r'(?<=[{,])\s*(?P<key>[^\s"{}\[\],:<][^{}\[\],:]*):|(?P<null>\bNone\b)'
_PYTHON = re.compile(rf"{STRING}|'(?:\\.|[^'\\])*'|(?<![\w.-])([A-Za-z_][\w.-]*)\s*([(=]?)|\)", re.DOTALL)


def _text(text: str, options: Options) -> str:
    return Untyped(unmarked(text).strip() if options.get("strip", True) else unmarked(text))


def _json(text: str, options: Options) -> Any:
    quotes = [f"{re.escape(a)}(?P<string>.*?){re.escape(b)}" for a, b in options.get("string_delims", ())]
    dialect = compiled("|".join([*quotes, STRING, *[_BARE_KEY] * bool(options.get("unquoted_keys"))]))

    def standard(match: Any) -> str:
        string, key, null = map(match.groupdict().get, ("string", "key", "null"))
        if key:
            return f"{json.dumps(unmarked(key).strip())}:"
        return json.dumps(unmarked(string)) if string is not None else "null" if null else str(match[0])

    fenced = _FENCE.fullmatch(text)
    plain = unmarked(dialect.sub(standard, fenced[1] if fenced else text, timeout=SECONDS))
    try:
        return loose_json(plain)
    except MALFORMED:
        if options.get("allow_non_json"):
            return _text(text, options)
        if options.get("several"):
            return _one_after_another(plain)
        raise


def _one_after_another(text: str) -> list[Any]:
    """Several objects, with a semicolon, a comma or only white space between them."""
    between = re.compile(rf"{STRING}|(?P<gap>\}}\s*[;,]?\s*\{{)", re.DOTALL)
    return list(loose_json("[" + between.sub(lambda match: "}, {" if match["gap"] else match[0], text) + "]"))


def _inner(text: str, parser: Options | None) -> Any:
    return _PARSERS[parser.get("name", "text")](text, parser.get("args", {})) if parser else Untyped(unmarked(text))


def _tags(text: str, options: Options) -> dict[str, Any]:
    pattern, values = compiled(options["tag_pattern"]), dict[str, list[Any]]()
    if re.sub(r"<[^<>=]*>", "", pattern.sub("", text, timeout=SECONDS)).strip():
        raise ValueError("part of the text is in no tag")
    for match in pattern.finditer(text, timeout=SECONDS):
        parser, by = options.get("value_parser"), options.get("value_parser_by")
        value = _inner(match["value"], by["parsers"].get(match[by["group"]], parser) if by else parser)
        is_typed = by and isinstance(value, Untyped)  # the tag itself has said that it is a string
        values.setdefault(unmarked(match["key"]), []).append(unmarked(value[:]) if is_typed else value)
    return {key: each if each[1:] and options.get("merge_duplicates") else each[-1] for key, each in values.items()}


def _every_tag(text: str, options: Options) -> dict[str, Any]:
    """gpuffn's own syntax. Unlike transformers' `xml-inline`, it passes over nothing and takes no key twice.

    Either would let a value pose as another. A tag within one that is not closed begins an argument only if the tool has it.
    """
    pattern = compiled(options["tag_pattern"])
    spans: dict[str, slice] = {}
    position = 0
    unclosed = None
    while not compiled(r"\s*").fullmatch(text, position):
        if not (match := pattern.match(text, position, timeout=SECONDS)):
            raise ValueError("part of the text is in no tag")
        key = unmarked(match["key"])
        start, end = match.span("value")
        if unclosed and options["keys"] and key not in options["keys"]:
            key = unclosed
            start = spans.pop(key).start
        if key in spans:
            raise ValueError("an argument comes twice")
        spans[key] = slice(start, end)
        unclosed = key if match["unclosed"] else None
        position = match.end()
    return {key: Untyped(unmarked(text[span])) for key, span in spans.items()}


def _lines(text: str, options: Options) -> dict[str, Any]:
    lines = filter(str.strip, text.split(options.get("line_sep", "\n")))
    pairs = (line.split(options.get("kv_sep", ":"), 1) for line in lines)
    return {_text(key, options): _inner(_text(value, options), options.get("value_parser")) for key, value in pairs}


def _python_calls(text: str, options: Options) -> Any:
    """`[f(a=1)]` is rewritten as a literal, so names need not be Python's own, and nothing is ever run."""

    def literal(match: re.Match[str]) -> str:
        if match[2]:
            return f"{{'name': {match[1]!r}, 'arguments': {{" if match[2] == "(" else f"{match[1]!r}:"
        return {")": "}}", "true": "True", "false": "False", "null": "None"}.get(match[0].strip(), match[0])

    return ast.literal_eval(_PYTHON.sub(literal, unmarked(text).strip()))


_PARSERS: dict[str, Callable[[str, Options], Any]] = {
    "text": _text,
    "int": lambda text, _: int(text),
    "float": lambda text, _: float(text),
    "bool": lambda text, _: text.strip().lower() in ("true", "1"),
    "json": _json,
    "xml-inline": _tags,
    "tags": _every_tag,
    "kv-lines": _lines,
    "python-call-list": _python_calls,
}


def _filled(shape: Any, names: Mapping[str, Any]) -> Any:
    """`shape`, with the value of each string such as "{content.name}" in its place."""
    if isinstance(shape, dict):
        return {key: _filled(each, names) for key, each in shape.items()}
    if isinstance(shape, list):
        return [_filled(each, names) for each in shape]
    if not (isinstance(shape, str) and re.fullmatch(r"\{[\w.]+\}", shape)):
        return shape
    value: Any = names
    for key in shape[1:-1].split("."):
        value = value[key]
    return value


def value_of(field: Field, text: str, captures: Mapping[str, str], keys: Collection[str] = ()) -> Any:
    """`captures` are the named groups of the field's delimiters, and `keys` the arguments that the tool lists."""
    value = _PARSERS[field.spec.get("content", "text")](text, {**field.options, "keys": keys})
    shape = field.spec.get("transform")
    if shape is None:
        return value
    if field.spec.get("transform_each"):
        return [_filled(shape, {**captures, **each}) for each in value]
    return _filled(shape, {**captures, "content": value})
