"""The request of /v1/responses. Nothing is stored, so each one brings its whole conversation."""

import functools
from typing import Any, ClassVar

from gpuffn.serve.json_text import Json
from gpuffn.serve.protocol import (
    Body,
    GenerationRequest,
    Items,
    RequestError,
    ToolFields,
    schema_to_follow,
    unsupported,
)
from gpuffn.serve.response_items import STATELESS, Item, Reasoning, messages_of
from gpuffn.serve.toolbox import Tool, Toolbox, flat_choice, is_hosted


class Text(Body):
    ignored: ClassVar = frozenset({"verbosity"})
    format: Json | None = None

    def echo(self) -> Json:
        """In this API's own form, where it came in another."""
        schema = schema_to_follow("text.format", self.format)
        if not self.format or self.format.get("type") != "json_schema":
            return {"format": {"type": "text" if schema is None else "json_object"}}
        name = (self.format.get("json_schema") or self.format).get("name", "response")
        return {"format": {"type": "json_schema", "name": str(name), "schema": schema}}


class ResponsesRequest(GenerationRequest, ToolFields):
    neutral: ClassVar = GenerationRequest.neutral | {
        "truncation": ("disabled",),
        "background": (False,),
        "top_logprobs": (0,),
    }
    ignored: ClassVar = GenerationRequest.ignored | {"stream_options", "max_tool_calls"}
    input: str | Items[Item]
    instructions: str | None = None
    tools: Items[Tool] | None = None
    max_output_tokens: int | None = None
    reasoning: Reasoning | None = None
    text: Text | None = None
    include: Items[str] | None = None
    """The reasoning is sent in the clear, and no hosted tool has results to include."""
    previous_response_id: str | None = None

    @property
    def _items(self) -> list[Item]:
        return [Item(role="user", content=self.input)] if isinstance(self.input, str) else self.input

    @functools.cached_property
    def toolbox(self) -> Toolbox:
        return Toolbox([self.tools or [], *(item.tools for item in self._items if item.tools)])

    @property
    def left_out(self) -> list[str]:
        return sorted(self.toolbox.left_out)

    def prompts(self) -> list[Any]:
        if self.previous_response_id:
            raise unsupported("previous_response_id", self.previous_response_id, STATELESS)
        instructions = [Item(role="system", content=self.instructions)] if self.instructions else []
        context = self.reasoning.context if self.reasoning else None
        messages = messages_of([*instructions, *self._items], keeps_earlier_reasoning=context != "current_turn")
        if not messages:
            raise RequestError(400, "input must have at least one message", "input")
        return [messages]

    def _effort(self) -> str | None:
        """An item of the input may have changed it."""
        settings = [self.reasoning, *(item.reasoning for item in self._items if item.kind == "configuration_update")]
        return next((each.effort for each in reversed(settings) if each and each.effort is not None), None)

    def options(self) -> dict[str, Any]:
        if "message.output_text.logprobs" in (self.include or ()):
            raise unsupported("include", "message.output_text.logprobs")
        own = {
            "max_tokens": self.max_output_tokens,
            "reasoning_effort": self._effort(),
            "schema": schema_to_follow("text.format", self.text.format if self.text else None),
            "tools": self.toolbox.functions(),
            "tool_choice": None if self.tool_choice is None else self.toolbox.choice(self.tool_choice),
        }
        return super().options() | self.chat_options() | own

    def echo(self) -> Json:
        """The settings that a response repeats."""
        return {
            "instructions": self.instructions,
            "max_output_tokens": self.max_output_tokens,
            "temperature": self.temperature,
            "top_p": self.top_p,
            "reasoning": {"effort": self._effort()} if self.reasoning else None,
            "text": self.text.echo() if self.text else None,
            "tools": [tool.model_dump(exclude_none=True) for tool in self.tools or () if not is_hosted(tool)],
            "tool_choice": flat_choice(self.tool_choice or "auto"),
            "parallel_tool_calls": self.parallel_tool_calls is not False,
        }
