"""The items of a conversation in the Responses API, and the messages that they come to."""

from collections.abc import Sequence
from typing import Any, ClassVar, Literal

import pydantic

from gpuffn.serve.json_text import Json
from gpuffn.serve.protocol import Body, Items, RequestError, unsupported
from gpuffn.serve.toolbox import SEARCH, Tool, function_name, function_names
from gpuffn.text.image_parts import is_image

STATELESS = ": this server stores nothing, so send the whole conversation as input"
_TEXT_PARTS = ("input_text", "output_text", "reasoning_text", "summary_text", "text")
_CALLS = ("function_call", "custom_tool_call", "tool_search_call")
_RESULTS = ("function_call_output", "custom_tool_call_output", "tool_search_output")
Content = str | Items[Json] | None


class Reasoning(Body):
    ignored: ClassVar = frozenset({"summary", "generate_summary"})
    neutral: ClassVar = {"mode": ("standard",)}
    effort: str | None = None
    context: Literal["auto", "current_turn", "all_turns"] | None = None


class Item(pydantic.BaseModel):
    type: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Content = None
    summary: Content = None
    call_id: str | None = None
    namespace: str | None = None
    name: str | None = None
    arguments: str | Json | None = None
    input: str | None = None
    output: Content = None
    tools: Items[Tool] | None = None
    reasoning: Reasoning | None = None
    text: Any = None
    tool_calls: Any = None

    @property
    def kind(self) -> str:
        return self.type or ("message" if self.role else "item_reference")


def _text(content: Content) -> str:
    if not isinstance(content, list):
        return content or ""
    if not all(part.get("type") in _TEXT_PARTS and isinstance(part.get("text"), str) for part in content):
        raise RequestError(400, f"input must have only parts of text or images, got {content!r:.80}", "input")
    return "".join(part["text"] for part in content)


def _with_images(content: Content) -> str | list[Json]:
    """A user's message and a tool's result may have images too."""
    if not isinstance(content, list) or not any(map(is_image, content)):
        return _text(content)
    return [part if is_image(part) else {"type": "text", "text": _text([part])} for part in content]


def _call(item: Item) -> Json:
    name = SEARCH if item.kind == "tool_search_call" else function_name(item.namespace, item.name or "")
    arguments = {"input": item.input or ""} if item.kind == "custom_tool_call" else item.arguments
    return {"id": item.call_id, "name": name, "arguments": arguments}


def _result(item: Item) -> str | list[Json]:
    if item.kind == "tool_search_output":
        return f"Found: {', '.join(function_names(item.tools or ())) or 'nothing'}"
    return _with_images(item.output)


def _add(messages: list[Json], item: Item) -> None:
    """An assistant's turn is several items: its reasoning, its text, and each of its calls."""
    kind = item.kind
    if item.tool_calls:
        raise unsupported("input.tool_calls", item.tool_calls, ": each call is an item of the type function_call")
    if kind in _RESULTS:
        messages.append({"role": "tool", "tool_call_id": item.call_id, "content": _result(item)})
    elif kind == "message" and item.role != "assistant":
        messages.append({"role": item.role, "content": _with_images(item.content)})
    elif kind in ("message", "reasoning", *_CALLS):
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": "", "reasoning_content": "", "tool_calls": []})
        if kind in _CALLS:
            messages[-1]["tool_calls"].append(_call(item))
        else:
            key = "content" if kind == "message" else "reasoning_content"
            messages[-1][key] += _text(item.content or item.summary)
    elif kind == "configuration_update":
        if item.text or item.tools:
            raise unsupported("input", kind, " for anything but the reasoning effort")
    elif kind != "additional_tools":
        raise unsupported("input", kind, STATELESS * (kind == "item_reference"))


def messages_of(items: Sequence[Item], keeps_earlier_reasoning: bool) -> list[Json]:
    """Earlier reasoning is that before the last user's message. Many templates drop it in any case."""
    turn_start = max((index for index, item in enumerate(items) if item.role == "user"), default=0)
    messages: list[Json] = []
    for index, item in enumerate(items):
        if keeps_earlier_reasoning or item.kind != "reasoning" or index > turn_start:
            _add(messages, item)
    return messages
