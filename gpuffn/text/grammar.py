"""A grammar for llguidance, in its Lark syntax: free thinking, and then JSON, text or tool calls."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from gpuffn.errors import ArgumentError
from gpuffn.text.forms import Calls, Thinking
from gpuffn.text.tools import Schema, Tool, alternatives, choices_of, is_any_text

MAX_CALLS = 16  # a small model may repeat a call for ever
# With free white space a small model can write nothing else until its tokens run out.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_GAP = r"/[ \n]{1,4}/?"
_QUOTE = '<|"|>'


class Grammar:
    """Each method gives an expression, and adds the rules that it needs."""

    def __init__(self, markers: Mapping[str, int]) -> None:
        """`markers` has those that are tokens. The others are spelled."""
        self._markers, self._rules = markers, [r"ANY: /(.|\n)*/"]
        self._split = re.compile(
            f"({'|'.join(map(re.escape, sorted(markers, key=len, reverse=True))) or '(?!)'})"
        ).split

    def text_of(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules])

    def _rule(self, body: str, prefix: str = "rule", attributes: str = "") -> str:
        self._rules.append(f"{(name := f'{prefix}{len(self._rules)}')}{attributes}: {body}")
        return name

    def _either(self, bodies: Sequence[str]) -> str:
        return self._rule(" | ".join(body.strip() or '""' for body in bodies))

    def literal(self, text: str) -> str:
        parts = filter(None, self._split(text))
        return " ".join(f"<[{self._markers[part]}]>" if part in self._markers else json.dumps(part) for part in parts)

    def _until(self, end: str) -> str:
        """Any text, and then `end`."""
        head = next(filter(None, self._split(end)))
        if head in self._markers:
            return f"{self._rule('ANY')} {self.literal(end)}"
        return f"{self._rule(f'ANY {json.dumps(head)}', attributes='[lazy]')} {self.literal(end[len(head) :])}"

    def json(self, schema: Schema, lenient: bool = False) -> str:
        """`lenient` passes over the keywords that llguidance cannot follow."""
        try:
            options = {**_LAYOUT, **schema.get("x-guidance", {}), "lenient": lenient}
            return self._rule(f"%json {json.dumps({**schema, 'x-guidance': options}, allow_nan=False)}")
        except (ValueError, TypeError, RecursionError) as error:
            raise ArgumentError(f"schema must be a JSON schema: {error}") from error

    def thinking(self, form: Thinking, is_open: bool) -> str:
        rest = f"{self._until(form.close.strip())} {_GAP}"
        return rest if is_open else self._either([f"{self.literal(form.open.strip())} {rest}", ""])

    def _value(self, form: Calls, schema: Any, root: Schema, lenient: bool) -> str:
        """A string is written bare, unless its schema says more than a bare string can be held to."""
        before, after = ("", "\n</parameter>\n") if form.arguments == "xml" else (_QUOTE, _QUOTE)
        schemas = alternatives(schema, root)
        choices = [choice for each in schemas for choice in choices_of(each) or [None]]
        if is_any_text(schemas):
            return f"{self.literal(before)} {self._until(after)}"
        if choices and all(choice and isinstance(choice, str) for choice in choices):
            return f"{self.literal(before)} {self._either(list(map(json.dumps, choices)))} {self.literal(after)}"
        shared = {key: root[key] for key in ("$defs", "definitions") if key in root}
        value = self.json({**shared, **(schema if isinstance(schema, Mapping) else {})}, lenient)
        return f"{value} {self.literal(after) if form.arguments == 'xml' else ''}"

    def _arguments(self, form: Calls, tool: Tool) -> str:
        root = tool.parameters
        if form.arguments == "json":
            is_open = not root["properties"] and root.keys() & {"$ref", "anyOf", "oneOf", "allOf"}
            return self.json(
                {"type": "object", **({} if is_open else {"additionalProperties": False}), **root}, not tool.strict
            )
        name, separator = ("<parameter={}>\n", "") if form.arguments == "xml" else ("{}:", '","')
        schema = next(iter(alternatives(root, root)), {})
        members, required = schema.get("properties", {}), schema.get("required", [])
        if not (schema and isinstance(members, dict) and isinstance(required, list)):
            raise ArgumentError(f"The parameters of {tool.name} must be the JSON schema of an object, got {root!r:.80}")
        from_first = after_one = ""  # the remaining parameters, where none has been written yet and where one has
        for key, member in reversed(members.items()):
            own = self._rule(f"{json.dumps(name.format(key))} {self._value(form, member, root, not tool.strict)}")
            may_skip = key not in required
            from_first = self._either([f"{own} {after_one}", *[from_first] * may_skip])
            after_one = self._either([f"{separator} {own} {after_one}", *[after_one] * may_skip])
        return from_first

    def _call(self, form: Calls, tool: Tool) -> str:
        before, after = form.call.split("ARGUMENTS")
        head = " /[A-Za-z0-9]{9}/ ".join(self.literal(part.replace("NAME", tool.name)) for part in before.split("CODE"))
        return f"{head} {self._arguments(form, tool)} {self.literal(after)}"

    def _after_opener(self, form: Calls, tools: Sequence[Tool], several: bool) -> str:
        call = self._either([self._call(form, tool) for tool in tools])
        more = f"({self.literal(form.between)} {call}){{0,{MAX_CALLS - 1}}}" if several and form.between else ""
        return self._rule(f"{self.literal(form.first)} {call} {more} {self.literal(form.last)}")

    def calls(self, form: Calls, tools: Sequence[Tool], several: bool) -> str:
        return f"{self._either(list(map(self.literal, form.openers)))} {self._after_opener(form, tools, several)}"

    def text_or_calls(self, form: Calls, tools: Sequence[Tool], several: bool, header: str) -> str:
        """Free text after `header`, in which whatever opens a call must go on as one."""
        rest, text = self._after_opener(form, tools, several), "ANY"
        if form.start_pattern:
            text = self._rule(f"ANY & ~/{form.start_pattern}(.|\\n)*/", "TEXT")
        opened = [self.literal(each) if header or form.start_pattern else self._until(each) for each in form.openers]
        return self._either([f"{self.literal(header)} {self._rule(text)}", f"{self._either(opened)} {rest}"])
