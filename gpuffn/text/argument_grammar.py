"""The grammar of one tool's arguments.

llguidance holds an object's members to the schema's order, so a model that begins with a later one could never give an
earlier one. Objects, and whatever leads to them, are therefore written out here. So is a free number, to which it would
allow any exponent. Every other value is left to llguidance.
"""

import functools
from collections.abc import Mapping
from typing import Any

from gpuffn.errors import ArgumentError
from gpuffn.text import schemas
from gpuffn.text.calls import banned_in_text, written_key
from gpuffn.text.forms import JSON, Calls, Syntax
from gpuffn.text.grammar import Grammar, matching, spelled
from gpuffn.text.schemas import Judge, Schema
from gpuffn.text.tools import Tool

_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties"}
_ARRAY_KEYWORDS = {"type", "items", "minItems", "maxItems"}
# A rule's parameter has 64 bits. The last says that a member has been written, and each other stands for one member.
_GROUP = 63
_HAS_MEMBER = 1 << _GROUP
# With no more digits than these, it cannot overflow a float.
_NUMBER = r"/-?(0|[1-9][0-9]{0,199})(\.[0-9]+)?([eE](-[0-9]{1,3}|\+?[0-9]{1,2}))?/"
_ANY_KEY = r'/[^"\\\x00-\x1f]*/'
_BARE_KEY = "/[A-Za-z0-9_.$@-]+/"


def _self_contained(schema: Schema, root: Schema) -> Schema:
    """A part of the root, with those other parts that it refers to, and no more."""
    names: dict[str, str] = {}
    waiting: list[str] = []

    def moved(part: Any) -> Any:
        if isinstance(part, list):
            return list(map(moved, part))
        if not isinstance(part, Mapping):
            return part
        copy = {key: moved(each) for key, each in part.items() if not (key == "$id" and isinstance(each, str))}
        reference = part.get("$ref")
        if isinstance(reference, str) and schemas.referred(reference, root) is not None:
            if reference not in names:
                names[reference] = f"part{len(names)}"
                waiting.append(reference)
            copy["$ref"] = f"#/$defs/{names[reference]}"
        return copy

    own = moved({key: each for key, each in schema.items() if key not in ("$defs", "definitions")})
    parts = {}
    while waiting:
        reference = waiting.pop()
        parts[names[reference]] = moved(schemas.referred(reference, root))
    return {**own, "$defs": parts} if parts else dict(own)


def _is_object(schema: Schema) -> bool:
    required = schema.get("required", [])
    has_names = isinstance(required, list) and all(isinstance(name, str) for name in required)
    return schema.get("type") == "object" and has_names and isinstance(schema.get("properties", {}), Mapping)


def _is_written_out(schema: Schema) -> bool:
    """Whether llguidance would write no object or array for it. Its lexemes and ours must not compete in a union."""
    types = schemas.types_of([schema])
    keywords = schemas.constraints(schema)
    if "object" in types and not keywords <= _OBJECT_KEYWORDS:
        return False
    return keywords <= _ARRAY_KEYWORDS if "array" in types else bool(types)


class ArgumentGrammar:
    def __init__(self, grammar: Grammar, form: Calls, tool: Tool) -> None:
        self._grammar = grammar
        self._form = form
        self._tool = tool
        self._root = tool.parameters
        self._references: dict[str, str] = {}

    @functools.cached_property
    def _judge(self) -> Judge:
        return Judge(self._root)

    def arguments(self) -> str:
        """A tool gets no argument that it does not list, unless its schema asks for others."""
        syntax = self._form.arguments
        options: list[Schema] = [{"type": "object", **each} for each in schemas.alternatives(self._root, self._root)]
        is_intersection = len(options) > 1 and "allOf" in self._root
        are_objects = options and all(map(_is_object, options))
        is_plain = all(schemas.constraints(each) <= _OBJECT_KEYWORDS for each in options) and not is_intersection
        if syntax is JSON and not (are_objects and is_plain and len(options) == 1):
            is_open = not self._root["properties"] and self._root.keys() & {"$ref", "anyOf", "oneOf", "allOf"}
            return self._left_to_llguidance({"type": "object", "additionalProperties": bool(is_open), **self._root})
        if not are_objects:
            raise self._refusal("the JSON schema of an object")
        if self._tool.strict and not is_plain:
            raise self._refusal(
                "an object with only properties and required, to be strict in this model's form of call"
            )
        if is_intersection:
            options = [functools.reduce(schemas.joined, options)]
        return self._grammar.either([self._object({"additionalProperties": False, **each}, syntax) for each in options])

    def _refusal(self, wanted: str) -> ArgumentError:
        return ArgumentError(f"The parameters of {self._tool.name} must be {wanted}, got {self._root!r:.80}")

    def _left_to_llguidance(self, schema: Schema) -> str:
        return self._grammar.json(_self_contained(schema, self._root), lenient=not self._tool.strict)

    def _json(self, schema: object) -> str:
        """A value in JSON."""
        if not isinstance(schema, Mapping) or not (keywords := schemas.constraints(schema)):
            return self._anything()
        if keywords == {"$ref"} and isinstance(schema["$ref"], str):
            return self._reference(schema["$ref"])
        if keywords == {"anyOf"} and isinstance(schema["anyOf"], list) and all(schema["anyOf"] or [None]):
            if all(map(_is_written_out, schemas.alternatives(schema, self._root))):
                return self._grammar.either([self._json(each) for each in schema["anyOf"]])
        elif isinstance(schema.get("type"), list) and schema["type"] and _is_written_out(schema):
            return self._grammar.either([self._json({**schema, "type": each}) for each in schema["type"]])
        elif keywords <= _OBJECT_KEYWORDS and _is_object(schema):
            return self._object(schema, JSON)
        elif keywords <= _ARRAY_KEYWORDS and schema.get("type") == "array":
            return self._array(schema)
        elif keywords == {"type"} and schema["type"] == "number":
            return self._grammar.rule(_NUMBER)
        return self._left_to_llguidance(schema)

    def _anything(self) -> str:
        if "" not in self._references:
            self._references[""] = self._grammar.new_name()
            types = ["object", "array", "string", "number", "boolean", "null"]
            self._grammar.define(self._references[""], self._json({"type": types}))
        return self._references[""]

    def _reference(self, reference: str) -> str:
        if reference not in self._references:  # It is named first, since a schema may refer to itself.
            target = schemas.referred(reference, self._root)
            if target is None:
                return self._left_to_llguidance({"$ref": reference})
            self._references[reference] = self._grammar.new_name()
            self._grammar.define(self._references[reference], self._json(target))
        return self._references[reference]

    def _array(self, schema: Schema) -> str:
        items = schema.get("items", True)
        fewest = schema.get("minItems", 0)
        most = schema.get("maxItems")
        has_counts = type(fewest) is int and (most is None or (type(most) is int and most >= max(1, fewest)))
        if not has_counts or items is False or isinstance(items, list):
            return self._left_to_llguidance(schema)
        item = self._json(items)
        repeats = f"{max(0, fewest - 1)},{'' if most is None else most - 1}"
        listed = item if most == 1 else f"{item} ({spelled(JSON.separator)} {item}){{{repeats}}}"
        return self._grammar.rule(f'"[" ({listed}){"" if fewest else "?"} "]"')

    def _object(self, schema: Schema, syntax: Syntax) -> str:
        """Its members in any order, each at most once. For a required `a` and an optional `b`, the rule is in short:

        members: a members(with a) if not a yet | b members(with b) if not b yet | "}" if a already
        """
        required = list(dict.fromkeys(schema.get("required", [])))
        others = schema.get("additionalProperties", True)
        listed = {**dict.fromkeys(required, others or True), **schema.get("properties", {})}
        keys = [key for key, member in listed.items() if member is not False]
        members = [self._member(key, listed[key], syntax) for key in keys]
        unlisted = "" if others is False else self._unlisted(list(listed), others, syntax)
        if not members and not unlisted:
            return spelled("".join(syntax.braces))
        # llguidance has a limit on the depth of recursion to the right, so these are a repetition.
        more = self._grammar.rule(f"({spelled(syntax.separator)} {unlisted})*") if unlisted else ""
        separator = self._grammar.new_name()
        self._grammar.define(
            f"{separator}::_", f'"" %if bit_clear({_GROUP}) | {spelled(syntax.separator)} %if bit_set({_GROUP})'
        )
        closing = spelled(syntax.braces[1])
        rest = ""
        for start in reversed(range(0, max(1, len(members)), _GROUP)):
            name = self._grammar.new_name()
            group = members[start : start + _GROUP]
            choices = [
                f"{separator}::_ {member} {more} {name}::bit_or({_HAS_MEMBER | 1 << bit:#x}) %if bit_clear({bit})"
                for bit, member in enumerate(group)
            ]
            if unlisted:
                choices.append(f"{unlisted} {more} {name}::set_bit({_GROUP}) %if bit_clear({_GROUP})")
            needed = min(len(group), len(required) - start)  # The required members come first in `listed`.
            condition = f"is_ones([0:{needed}])" if needed > 0 else "true"
            choices.append(f"{rest or closing} %if {condition}")
            self._grammar.define(f"{name}::_", " | ".join(choices))
            rest = f"{name}::bit_and({_HAS_MEMBER:#x})"
        return self._grammar.rule(f"{spelled(syntax.braces[0])} {name}::0x0")

    def _unlisted(self, keys: list[str], schema: object, syntax: Syntax) -> str:
        before, after = map(spelled, syntax.key.split("KEY"))
        taken = "".join(f" & ~{spelled(written_key(syntax, key))}" for key in keys)
        key = self._grammar.rule(f"({before} {_ANY_KEY if syntax is JSON else _BARE_KEY} {after}){taken}", "KEY")
        return self._grammar.rule(f"{key} {self._value(schema, syntax)}")

    def _member(self, key: str, schema: object, syntax: Syntax) -> str:
        if syntax.closing_tag and (not key or set(key) & set(">\n")):
            raise self._refusal("named with neither > nor a line break, in this model's form of call")
        return self._grammar.rule(f"{spelled(written_key(syntax, key))} {self._value(schema, syntax)}")

    def _value(self, schema: object, syntax: Syntax) -> str:
        """A string is written bare, unless its schema says more than a bare string can be held to."""
        if syntax is JSON:
            return self._json(schema)
        grammar = self._grammar
        options = schemas.alternatives(schema, self._root)
        before, after = ("\n", f"\n{syntax.closing_tag}\n") if syntax.closing_tag else (syntax.quote, syntax.quote)
        if schemas.is_any_text(options) and syntax.closing_tag:
            return self._lines(syntax)
        if schemas.is_any_text(options):
            text = f"{grammar.literal(before)} {grammar.until(after)}"
            return grammar.either([text, '"null"']) if self._judge.fits(None, schema) else text
        if choices := self._bare_choices(schema, options):
            return f"{grammar.literal(before)} {grammar.either(list(map(spelled, choices)))} {grammar.literal(after)}"
        value = self._json(schema)
        return f"{spelled(before)} {value} {spelled(after)}" if syntax.closing_tag else value

    def _bare_choices(self, schema: object, options: list[Schema]) -> list[str]:
        """The strings that an enum allows, if it has nothing else and none of them could be taken for markup."""
        choices = [choice for each in options for choice in schemas.choices_of(each) or [None]]
        if not all(choice and isinstance(choice, str) and not set(choice) & set("<\n") for choice in choices):
            return []
        return [choice for choice in choices if self._judge.fits(choice, schema)]

    def _lines(self, syntax: Syntax) -> str:
        """Any text up to the closing tag, but for what the reader would take for the end of the value."""
        banned = " | ".join(map(matching, banned_in_text(self._form)))
        ending = spelled(f"\n{syntax.closing_tag}")
        text = self._grammar.rule(f'("\\n" ANY) & (ANY {ending}) & ~(ANY ({banned}) ANY)', "TEXT")
        return f'{self._grammar.rule(text, attributes="[lazy]")} "\\n"'
