"""Tools and their calls, in OpenAI's forms."""

import contextlib
import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gpuffn import checks
from gpuffn.errors import ArgumentError, ArgumentTypeError
from gpuffn.text.schemas import Schema

MAX_TOOLS, _DEEPEST = 512, 64
NAME = re.compile(r"[\w.:-]{1,128}", re.ASCII)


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
    elif isinstance(value, float) and not math.isfinite(value):
        raise ArgumentError(f"{name} must have only finite numbers, got {value}")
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
