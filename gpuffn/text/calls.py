"""How calls are written and read. Both follow from their form in forms.py."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from gpuffn.text.forms import JSON, Calls, Fields, Syntax

_PLACES = re.compile("(NAME|CODE|ARGUMENTS)")
_CAPTURES = {"NAME": r"(?P<name>[\w.:-]+)", "CODE": r"\w*"}


def written_key(syntax: Syntax, key: str) -> str:
    """A key that would not read back bare is in quotes, as in JSON."""
    is_bare = syntax.closing_tag or (syntax.quote and re.fullmatch(r"[\w.$@-]+", key))
    return syntax.key.replace('"', "").replace("KEY", key if is_bare else json.dumps(key, ensure_ascii=False))


def _written_value(syntax: Syntax, value: object) -> str:
    if syntax.closing_tag:
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        return f"\n{text}\n{syntax.closing_tag}\n"
    if isinstance(value, Mapping):
        return _written_arguments(syntax, value)
    if isinstance(value, list | tuple):
        return f"[{syntax.separator.join(_written_value(syntax, item) for item in value)}]"
    if isinstance(value, str) and syntax.quote:
        return syntax.quote + value + syntax.quote
    return json.dumps(value, ensure_ascii=False)


def _written_arguments(syntax: Syntax, arguments: Mapping[str, object]) -> str:
    members = (written_key(syntax, str(key)) + _written_value(syntax, value) for key, value in arguments.items())
    return syntax.braces[0] + syntax.separator.join(members) + syntax.braces[1]


def written_calls(form: Calls, calls: Sequence[Mapping[str, Any]], text: str = "") -> str:
    """The calls of one message, after its text."""

    def written(call: Mapping[str, Any]) -> str:
        arguments = _written_arguments(form.arguments, call["function"]["arguments"])
        values = {"NAME": call["function"]["name"], "CODE": call["id"], "ARGUMENTS": arguments}
        return _PLACES.sub(lambda match: values[match[0]], form.call)

    listed = (form.between or "").join(map(written, calls))
    return text_before_calls(form, text) + form.openers[0] + form.first + listed + form.last


def text_before_calls(form: Calls, text: str) -> str:
    return form.around_text[0] + text + form.around_text[1] if text else ""


def loosely(text: str) -> str:
    """A pattern for a form's text, in which any white space, or none, stands for what the form has."""
    parts = (r"\s*".join(map(re.escape, re.split(r"\s+", part))) for part in _PLACES.split(text.strip()))
    return "".join(_CAPTURES.get(part, part) for part in parts)


def _tag_pattern(syntax: Syntax) -> str:
    """A value that begins on a line of its own ends only beside a line break, so tags within a line are part of it."""
    before, after = map(re.escape, syntax.key.split("KEY"))
    close = re.escape(syntax.closing_tag)
    following = rf"(?={before}|\Z)"
    ends = [
        rf"\n{close}\s*{following}",
        rf"{close}\s*\n[ \t]*{following}",
        rf"{close}\s*(?={before}[^>\n]+{after}\n)",
        rf"(?P<unclosed>\n)[ \t]*(?={before})",
        r"\n\Z",
    ]
    empty = rf"(?P<value>)\n{close}\s*{following}"
    within_a_line = rf"(?!\n)(?P<value>.*?)(?:\n?{close}\s*{following}|\s*(?={before}))"
    on_its_own_lines = rf"\n(?P<value>.*?)(?:{'|'.join(ends)})"
    return rf"\s*{before}(?P<key>[^>\n]+){after}(?:{empty}|{on_its_own_lines}|{within_a_line})"


def banned_in_text(form: Calls) -> list[str]:
    """Patterns at which the reader would end a value between tags early. A grammar keeps them out of every value."""
    before, after = map(re.escape, form.arguments.key.split("KEY"))
    close = re.escape(form.arguments.closing_tag)
    return [
        rf"\n[ \t]*{before}",
        rf"{close}\s*{before}[^>\n]+{after}\n",
        rf"{close}\s*{loosely(form.tail.split()[0])}",
        loosely(form.head.split("NAME")[0]),
        loosely(form.tail),
    ]


def _content(syntax: Syntax) -> dict[str, Any]:
    if syntax.closing_tag:
        return {"content": "tags", "content_args": {"tag_pattern": _tag_pattern(syntax)}}
    options = {"unquoted_keys": True, "string_delims": [[syntax.quote] * 2]} if syntax.quote else {}
    return {"content": "json", "content_args": options}


def call_fields(form: Calls) -> Fields:
    """How the calls are read, in the format of transformers' `response_template`."""
    opener = loosely(next(filter(None, form.openers)))
    if form.head.lstrip().startswith("{"):  # The name is within the JSON, so all of that is read as one value.
        opens = [opener]
        closes = [loosely(form.tail.removeprefix("}"))]
        field = _content(JSON) | {"content_args": {"several": True}}
    else:
        repeats_opener = form.between is None or form.between.strip()
        opens = [rf"(?:{opener}\s*){'' if repeats_opener else '?'}{loosely(form.head)}"]
        closes = [loosely(form.tail)]
        field = _content(form.arguments) | {"transform": {"name": "{name}", "arguments": "{content}"}}
    if not form.arguments.closing_tag:  # JSON shows where it ends, so the next call may follow one that was not closed.
        closes.append(f"(?={opener})")
    field["open_pattern"] = "|".join(filter(None, [*opens, form.other_open]))
    field["close_pattern"] = "|".join(filter(None, [*closes, form.other_close]))
    ends_list = form.last and not form.first
    markup = {"list": {"open_pattern": loosely(form.last), "close_pattern": ""}} if ends_list else {}
    return {"tool_calls": field, **markup}
