"""The request of /v1/responses. Nothing is stored, so each one brings its whole conversation."""

from typing import Any, ClassVar, Literal

import pydantic

from gpuffn.serve.protocol import Body, GenerationRequest, RequestError, ToolFields, schema_to_follow, unsupported

_TEXT_PARTS = ("input_text", "output_text", "reasoning_text", "summary_text", "text")
_STATELESS = ": this server stores nothing, so send the whole conversation as input"
Content = str | list[dict[str, Any]] | None


def _text(content: Content) -> str:
    if not isinstance(content, list):
        return content or ""
    if not all(part.get("type") in _TEXT_PARTS and isinstance(part.get("text"), str) for part in content):
        raise RequestError(400, f"input must have only text parts, got {content!r:.80}", "input")
    return "".join(part["text"] for part in content)


class Item(pydantic.BaseModel):
    type: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Content = None
    summary: Content = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None
    output: Content = None


def _add(messages: list[dict[str, Any]], item: Item) -> None:
    """An assistant's turn is several items: its reasoning, its text, and each of its calls."""
    kind = item.type or ("message" if item.role else "item_reference")
    if kind == "function_call_output":
        messages.append({"role": "tool", "tool_call_id": item.call_id, "content": _text(item.output)})
    elif kind == "message" and item.role != "assistant":
        role, text = "system" if item.role == "developer" else item.role, _text(item.content)
        if role == "system" and len(messages) == 1 and messages[0]["role"] == "system":  # most templates take only one
            text = f"{messages.pop()['content']}\n\n{text}"
        messages.append({"role": role, "content": text})
    elif kind in ("message", "reasoning", "function_call"):
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": "", "reasoning_content": "", "tool_calls": []})
        if kind == "function_call":
            messages[-1]["tool_calls"].append({"id": item.call_id, "name": item.name, "arguments": item.arguments})
        else:
            key = "content" if kind == "message" else "reasoning_content"
            messages[-1][key] += _text(item.content or item.summary)
    else:
        raise unsupported("input", kind, _STATELESS * (kind == "item_reference"))


class Reasoning(Body):
    ignored: ClassVar = frozenset({"summary", "generate_summary"})
    effort: str | None = None


class Text(Body):
    ignored: ClassVar = frozenset({"verbosity"})
    format: dict[str, Any] | None = None


class ResponsesRequest(GenerationRequest, ToolFields):
    neutral: ClassVar = {"truncation": ("disabled",), "background": (False,), "top_logprobs": (0,)}
    ignored: ClassVar = GenerationRequest.ignored | {"stream_options", "max_tool_calls"}
    input: str | list[Item]
    instructions: str | None = None
    max_output_tokens: int | None = None
    reasoning: Reasoning | None = None
    text: Text | None = None
    include: list[Literal["reasoning.encrypted_content"]] | None = None
    """The reasoning is sent in the clear."""
    previous_response_id: str | None = None

    def prompts(self) -> list[Any]:
        if self.previous_response_id:
            raise unsupported("previous_response_id", self.previous_response_id, _STATELESS)
        messages = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for item in [Item(role="user", content=self.input)] if isinstance(self.input, str) else self.input:
            _add(messages, item)
        if not messages:
            raise RequestError(400, "input must have at least one message", "input")
        return [messages]

    def options(self) -> dict[str, Any]:
        own = {
            "max_tokens": self.max_output_tokens,
            "reasoning_effort": self.reasoning.effort if self.reasoning else None,
            "schema": schema_to_follow("text.format", self.text.format if self.text else None),
        }
        return super().options() | self.chat_options() | own
