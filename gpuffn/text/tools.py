"""Tools in OpenAI's forms, and a call's arguments in the types of its tool's schema."""

import contextlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gpuffn import checks
from gpuffn.errors import ArgumentError, ArgumentTypeError

Schema = Mapping[str, Any]
MAX_TOOLS, _DEEPEST = 512, 64
NAME = re.compile(r"[\w.:-]{1,128}", re.ASCII)
_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
_NOTES = {"type", "description", "title", "default", "examples", "nullable"}
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


class Untyped(str):
    """A value from a syntax that has only text."""


@dataclass(frozen=True)
class ToolCall:
    """A model's request that you run one of its tools. The message with the result names `id` as its `tool_call_id`."""

    id: str = field(compare=False)
    name: str
    arguments: dict[str, Any]

    def as_dict(self) -> dict[str, Any]:
        """In OpenAI's form, where the arguments are JSON text."""
        function = {"name": self.name, "arguments": json.dumps(self.arguments, ensure_ascii=False)}
        return {"id": self.id, "type": "function", "function": function}


class Tool(NamedTuple):
    name: str
    description: str
    parameters: Schema
    strict: bool

    def as_dict(self) -> dict[str, Any]:
        """With every key that some template takes for granted."""
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": function}


def _plain_json(name: str, value: Any, depth: int = 0) -> None:
    if depth > _DEEPEST:
        raise ArgumentError(f"{name} must be nested at most {_DEEPEST} levels deep")
    if isinstance(value, Mapping | list | tuple):
        for each in [*value, *value.values()] if isinstance(value, Mapping) else value:
            _plain_json(name, each, depth + 1)
    elif not isinstance(value, int | float | None):
        checks.text(f"Each value in {name}", value)


def _function(name: str, value: object) -> Mapping[str, Any]:
    """The chat API nests it under "function", and the Responses API does not."""
    if not isinstance(value, Mapping) or not isinstance(function := value.get("function", value), Mapping):
        raise ArgumentTypeError(f"{name} must be a dict in OpenAI's form, got {value!r:.60}")
    if value.get("type", "function") != "function":
        raise ArgumentError(f"{name} must be of the type 'function', got {value['type']!r:.60}")
    if not NAME.fullmatch(checks.text(f"{name}'s name", function.get("name"))):
        raise ArgumentError(f"{name}'s name must be 1 to 128 letters, digits or _.:-, got {function['name']!r:.60}")
    return function


def checked_tools(tools: object) -> dict[str, Tool]:
    if isinstance(tools, str) or not isinstance(tools, Sequence):
        raise ArgumentTypeError(f"tools must be a list of dicts in OpenAI's form, got {tools!r:.60}")
    if len(tools) > MAX_TOOLS:
        raise ArgumentError(f"tools must be at most {MAX_TOOLS}, got {len(tools)}")
    checked = {}
    for index, tool in enumerate(tools):
        function = _function(name := f"tools[{index}]", tool)
        parameters = function.get("parameters") or {"type": "object"}
        if not isinstance(parameters, Mapping) or not isinstance(parameters.get("properties", {}), Mapping):
            raise ArgumentTypeError(f"{name}'s parameters must be the JSON schema of an object, got {parameters!r:.60}")
        _plain_json(f"{name}'s parameters", parameters)
        if function["name"] in checked:
            raise ArgumentError(f"tools must have distinct names, got {function['name']!r} twice")
        description = checks.text(f"{name}'s description", function.get("description") or "")
        parameters = {**parameters, "properties": parameters.get("properties", {})}
        checked[function["name"]] = Tool(function["name"], description, parameters, bool(function.get("strict")))
    return checked


def checked_choice(choice: Any, tools: Mapping[str, Tool]) -> tuple[str, list[Tool]]:
    """ "none", "auto", "required" or "one", and the tools that may be called."""
    if isinstance(choice, str):
        mode, names = checks.choice("tool_choice", choice, ("none", "auto", "required")), list(tools)
    elif isinstance(choice, Mapping) and choice.get("type") == "allowed_tools":
        allowed = choice["allowed_tools"] if isinstance(choice.get("allowed_tools"), Mapping) else choice
        mode = checks.choice("tool_choice's mode", allowed.get("mode"), ("auto", "required"))
        names = list(checked_tools(allowed.get("tools")))
    else:
        mode, names = "one", [_function("tool_choice", choice)["name"]]
    if (mode in ("required", "one") and not names) or not tools.keys() >= set(names):
        raise ArgumentError(f"tool_choice must choose among tools, which has {list(tools)}, got {choice!r:.80}")
    return mode, [] if mode == "none" else [tools[name] for name in names]


def checked_call(name: str, call: object) -> dict[str, Any]:
    """One from an earlier turn, as templates take it: with its arguments as a dict."""
    function = _function(name, call := call.as_dict() if isinstance(call, ToolCall) else call)
    if isinstance(arguments := function.get("arguments") or {}, str):
        with contextlib.suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    if not isinstance(arguments, Mapping):
        raise ArgumentError(f"{name}'s arguments must be a JSON object, got {arguments!r:.60}")
    _plain_json(f"{name}'s arguments", arguments)
    assert isinstance(call, Mapping)
    return {"id": call.get("id"), "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def alternatives(schema: object, root: Schema, seen: set[int] | None = None) -> list[Schema]:
    """The plain schemas that its unions and references come to."""
    seen = set() if seen is None else seen
    if not isinstance(schema, Mapping) or id(schema) in seen:
        return []
    seen.add(id(schema))
    if isinstance(reference := schema.get("$ref"), str):
        target: Any = root
        for key in reference.split("/")[1:]:
            target = target.get(key) if isinstance(target, Mapping) else None
        return alternatives(target, root, seen)
    members = [each for key in ("anyOf", "oneOf", "allOf") if isinstance(schema.get(key), list) for each in schema[key]]
    return [plain for each in members for plain in alternatives(each, root, seen)] or [schema]


def choices_of(schema: Schema) -> list[Any]:
    return [schema["const"]] if "const" in schema else schema["enum"] if isinstance(schema.get("enum"), list) else []


def _types(schemas: Sequence[Schema]) -> set[str]:
    types = set()
    for schema in schemas:
        named = schema["type"] if isinstance(schema.get("type"), list) else [schema.get("type")]
        types |= {each for each in named if isinstance(each, str)} | ({"null"} if schema.get("nullable") else set())
        types |= {_TYPES.get(type(each), "null") for each in choices_of(schema)}
    return types


def is_any_text(schemas: Sequence[Schema]) -> bool:
    """Whether they ask for a string, or perhaps null, and nothing more."""
    return _types(schemas) - {"null"} == {"string"} and all(schema.keys() <= _NOTES for schema in schemas)


def _from_text(text: str, schemas: Sequence[Schema]) -> Any:
    types, spelled = _types(schemas), _PYTHON_WORDS.get(text.strip(), text)
    if not schemas or any(text in choices_of(schema) for schema in schemas):
        return text
    if is_any_text(schemas):
        return None if "null" in types and spelled == "null" else text
    try:
        value = json.loads(spelled, strict=False)
    except (ValueError, RecursionError):
        return text
    kind = _TYPES.get(type(value), "null")
    is_number = kind in ("integer", "number") and types & {"integer", "number"}
    return value if kind in types or is_number or not types else text


def typed(value: Any, schema: object, root: Schema) -> Any:
    """`value` in a type that `schema` allows, where it spells one. Any other is left as it is, for the tool to judge."""
    schemas = alternatives(schema, root)
    types = _types(schemas)
    if isinstance(value, Untyped) or (isinstance(value, str) and types and "string" not in types):
        value = _from_text(value[:], schemas)  # the slice is a plain str
    if isinstance(value, dict):
        listed = [each["properties"] for each in schemas if isinstance(each.get("properties"), Mapping)]
        others = [each["additionalProperties"] for each in schemas if "additionalProperties" in each]
        members = {key: [each[key] for each in listed if key in each] or others for key in value}
        return {key[:]: typed(each, _union(members[key]), root) for key, each in value.items()}
    if isinstance(value, list):
        items = _union([each["items"] for each in schemas if "items" in each])
        return [typed(each, items, root) for each in value]
    if isinstance(value, int | float) and types - {"null"} == {"string"}:
        return json.dumps(value)
    is_whole = isinstance(value, float) and value.is_integer()
    return int(value) if is_whole and "integer" in types and "number" not in types else value


def _union(schemas: list[Any]) -> Schema | None:
    return {"anyOf": schemas} if any(isinstance(each, Mapping) for each in schemas) else None
