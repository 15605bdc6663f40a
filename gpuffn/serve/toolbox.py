"""The tools of the Responses API. A model knows only functions, so each tool that the client runs is shown as one."""

import json
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal, NamedTuple, get_args

import pydantic
from pydantic import Field

from gpuffn.serve.json_text import Json
from gpuffn.serve.protocol import Items, RequestError
from gpuffn.text.tools import ToolCall

SEARCH = "tool_search"
_DEFAULT_NAMESPACE = "functions"
_TEXT_PARAMETERS = {
    "type": "object",
    "properties": {"input": {"type": "string", "description": "The tool's whole input, as plain text."}},
    "required": ["input"],
    "additionalProperties": False,
}
_HostedType = Literal[
    "clock",
    "code_interpreter",
    "file_search",
    "image_generation",
    "mcp",
    "programmatic_tool_calling",
    "web_search",
    "web_search_2025_08_26",
    "web_search_preview",
    "web_search_preview_2025_03_11",
]


class _Part(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(strict=True)


class Function(_Part):
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None

    def as_function(self) -> Json:
        return {"description": self.description, "parameters": self.parameters, "strict": self.strict}


class _FreeText(_Part):
    type: Literal["text"]


class _Grammar(_Part):
    type: Literal["grammar"]
    syntax: Literal["lark", "regex"]
    definition: str


class Custom(_Part):
    """Its input is one text."""

    type: Literal["custom"]
    name: str
    description: str | None = None
    format: _FreeText | _Grammar | None = None

    def as_function(self) -> Json:
        description = self.description or ""
        if isinstance(self.format, _Grammar):
            description += f"\nThe input must match this {self.format.syntax} grammar:\n{self.format.definition}"
        return {"description": description.strip(), "parameters": _TEXT_PARAMETERS}


class Namespace(_Part):
    type: Literal["namespace"]
    name: str
    description: str = ""
    tools: Items[Annotated[Function | Custom, Field(discriminator="type")]]


class Search(_Part):
    """It finds more tools, and its result lists them."""

    type: Literal["tool_search"]
    execution: Literal["server", "client"] | None = None
    description: str | None = None
    parameters: Json | None = None

    def as_function(self) -> Json:
        return {"description": self.description, "parameters": self.parameters}


class Hosted(_Part):
    """OpenAI runs such a tool on its own servers."""

    type: _HostedType


def _flat(tool: Any) -> Any:
    """Clients also send the chat API's form, which nests a function under "function"."""
    if not isinstance(tool, dict):
        return tool
    nested = tool.get("function")
    return {"type": "function"} | tool | (nested if isinstance(nested, dict) else {})


Tool = Annotated[
    Function | Custom | Namespace | Search | Hosted, Field(discriminator="type"), pydantic.BeforeValidator(_flat)
]


class _Entry(NamedTuple):
    tool: Function | Custom | Search
    namespace: Namespace | None = None


def function_name(namespace: str | None, name: str) -> str:
    """The name by which the model knows a tool."""
    return f"{namespace}.{name}" if namespace and namespace != _DEFAULT_NAMESPACE else name


def is_hosted(tool: Tool) -> bool:
    return isinstance(tool, Hosted) or (isinstance(tool, Search) and tool.execution != "client")


def _entries(tools: Iterable[Tool]) -> Iterator[tuple[str, _Entry]]:
    for tool in tools:
        if isinstance(tool, Namespace):
            for member in tool.tools:
                yield function_name(tool.name, member.name), _Entry(member, tool)
        elif isinstance(tool, Function | Custom):
            yield tool.name, _Entry(tool)
        elif isinstance(tool, Search) and not is_hosted(tool):
            yield SEARCH, _Entry(tool)


def function_names(tools: Iterable[Tool]) -> list[str]:
    return [name for name, _ in _entries(tools)]


def flat_choice(choice: str | Json) -> str | Json:
    """A `tool_choice` in the Responses API's own form, where it came in the chat API's."""
    if isinstance(choice, str):
        return choice
    if choice.get("type") != "allowed_tools":
        return {key: value for key, value in _flat(choice).items() if key != "function"}
    nested = choice.get("allowed_tools")
    allowed = nested if isinstance(nested, dict) else choice
    return {"type": "allowed_tools", "mode": allowed.get("mode"), "tools": allowed.get("tools")}


def _input_text(arguments: Json) -> str:
    """A model that is not held to the parameters may give the one text another name."""
    values = [arguments["input"]] if "input" in arguments else list(arguments.values())
    if len(values) == 1:
        return values[0] if isinstance(values[0], str) else json.dumps(values[0], ensure_ascii=False)
    return json.dumps(arguments, ensure_ascii=False) if arguments else ""


class Toolbox:
    def __init__(self, lists: Iterable[list[Tool]]) -> None:
        """A tool of a later list takes the place of one that has its name in an earlier list."""
        self._entries: dict[str, _Entry] = {}
        self.left_out: set[str] = set()
        """The types of the hosted tools. They are words of this file, so they can be logged."""
        for tools in lists:
            entries = list(_entries(tools))
            if len(dict(entries)) < len(entries):
                raise RequestError(400, "tools must have distinct names", "tools")
            self._entries.update(entries)
            self.left_out.update(tool.type for tool in tools if is_hosted(tool))

    def functions(self) -> list[Json]:
        functions = []
        described = None
        for name, (tool, namespace) in self._entries.items():
            function = {"type": "function", "name": name, **tool.as_function()}
            # A namespace is described once, with its first tool.
            if namespace and namespace.description and namespace is not described:
                function["description"] = f"{namespace.description}\n{function['description'] or ''}".strip()
                described = namespace
            functions.append(function)
        return functions

    def _named(self, reference: Any) -> list[Json]:
        """The functions that one member of a `tool_choice` names."""
        reference = _flat(reference) if isinstance(reference, dict) else {}
        kind = reference.get("type")
        if kind in get_args(_HostedType):
            return []
        name = SEARCH if kind == SEARCH else reference.get("name")
        if kind == "namespace":
            names = [key for key, entry in self._entries.items() if entry.namespace and entry.namespace.name == name]
        elif kind in ("function", "custom", SEARCH) and isinstance(name, str):
            names = [function_name(reference.get("namespace"), name)]
        else:
            raise RequestError(400, f"tool_choice must name tools, got {reference!r:.80}", "tool_choice")
        return [{"type": "function", "name": each} for each in names]

    def choice(self, choice: str | Json) -> str | Json:
        """A `tool_choice`, in terms of the functions."""
        choice = flat_choice(choice)
        if isinstance(choice, str):
            return choice
        if choice["type"] == "allowed_tools" and isinstance(choice.get("tools"), list):
            return choice | {"tools": [each for reference in choice["tools"] for each in self._named(reference)]}
        named = self._named(choice)
        if choice["type"] not in ("function", "custom"):
            raise RequestError(
                400, f"tool_choice can force a function or a custom tool, got {choice!r:.80}", "tool_choice"
            )
        return named[0]

    def item(self, call: ToolCall) -> Json:
        """The model's call of a function, as the output item that the client expects of that tool."""
        tool, namespace = self._entries.get(call.name) or _Entry(Function(type="function", name=call.name))
        if isinstance(tool, Search):
            return {"type": "tool_search_call", "call_id": call.id, "execution": "client", "arguments": call.arguments}
        item = {"call_id": call.id, "name": tool.name}
        if namespace:
            item["namespace"] = namespace.name
        if isinstance(tool, Custom):
            return {"type": "custom_tool_call", **item, "input": _input_text(call.arguments)}
        return {"type": "function_call", **item, "arguments": call.as_dict()["function"]["arguments"]}
