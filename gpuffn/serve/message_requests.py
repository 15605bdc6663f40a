"""The request of Anthropic's /v1/messages, and the messages and options that it comes to."""

import functools
import itertools
import re
from operator import attrgetter
from typing import Any, ClassVar, Literal

import pydantic
from pydantic import Field

from gpuffn.serve.json_text import Json
from gpuffn.serve.protocol import Body, GenerationRequest, Items, RequestError, schema_to_follow, unsupported

# Anthropic's own servers run these tools. A type also has a date at its end.
_HOSTED = ("web_search", "web_fetch", "code_execution", "tool_search", "advisor", "mcp_toolset")
# Claude Code sends this as a line of the system prompt. It changes with each request, which would defeat the cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
_EFFORT_BY_BUDGET = {"low": 4096, "medium": 16384}


class Source(pydantic.BaseModel):
    type: str
    media_type: str = ""
    data: str = ""
    url: str = ""
    content: "str | Items[Block]" = ""


class Block(pydantic.BaseModel):
    """Clients send an earlier turn back with whatever they keep in it, so other keys are passed over."""

    type: str
    text: str = ""
    thinking: str = ""
    title: str | None = None
    context: str | None = None
    source: Source | str | None = None
    id: str | None = None
    name: str | None = None
    input: Json | None = None
    tool_use_id: str | None = None
    tool_name: str = ""
    content: "str | Items[Block] | Json | None" = None
    is_error: bool | None = None


def _blocks(content: str | list[Block] | Json | None) -> list[Block]:
    if isinstance(content, dict):
        raise RequestError(400, "content must be a text or a list of blocks", "messages")
    return content if isinstance(content, list) else [Block(type="text", text=content or "")]


def _text(text: str) -> Json:
    return {"type": "text", "text": text}


def _parts_of(block: Block) -> list[Json]:
    source = block.source
    headings = [_text(each) for each in (block.title, block.context) if each]
    match block.type:
        case "text":
            return [_text(block.text)]
        case "tool_reference":
            return [_text(block.tool_name)]
        case "search_result":
            return [*headings, _text(str(source or "")), *_parts(_blocks(block.content))]
        case "image" if isinstance(source, Source):
            url = f"data:{source.media_type};base64,{source.data}" if source.type == "base64" else source.url
            return [{"type": "image_url", "image_url": url}]
        case "document" if isinstance(source, Source) and source.type in ("text", "content"):
            return [*headings, *_parts(_blocks(source.data or source.content))]
        case "document":
            raise RequestError(400, "A document must be text. This server reads no PDF.", "messages")
    raise unsupported("A block's type", block.type, " here")


def _parts(blocks: list[Block]) -> list[Json]:
    """Return OpenAI's parts. Those are joined as they are, so an empty line goes between two texts."""
    parts: list[Json] = []
    for block in blocks:
        for part in _parts_of(block):
            if part == _text(""):
                continue
            follows_text = parts and parts[-1]["type"] == part["type"] == "text"
            parts.append(_text(f"\n\n{part['text']}") if follows_text else part)
    return parts


def _result(block: Block) -> Json:
    parts = _parts(_blocks(block.content))
    if block.is_error:  # No template has a place for the flag.
        parts.insert(0, _text("Error: "))
    return {"role": "tool", "tool_call_id": block.tool_use_id, "content": parts or ""}


class Message(pydantic.BaseModel):
    role: Literal["system", "user", "assistant"]
    content: str | Items[Block]

    def translated(self) -> list[Json]:
        """The results of tools are messages of their own, which come before the rest."""
        blocks = _blocks(self.content)
        if self.role == "assistant":
            said = [each for each in blocks if each.type not in ("thinking", "redacted_thinking", "tool_use")]
            calls = [each for each in blocks if each.type == "tool_use"]
            message = {
                "role": "assistant",
                "content": _parts(said),
                "reasoning_content": "".join(each.thinking for each in blocks),
                "tool_calls": [{"id": each.id, "name": each.name, "arguments": each.input} for each in calls],
            }
            return [message]
        results = [_result(each) for each in blocks if each.type == "tool_result"]
        parts = _parts([each for each in blocks if each.type != "tool_result"])
        return [*results, {"role": self.role, "content": parts}] if parts or not results else results


class Tool(pydantic.BaseModel):
    type: str | None = None
    name: str | None = None
    description: str | None = None
    input_schema: Json | None = None
    strict: bool | None = None

    @property
    def is_hosted(self) -> bool:
        return (self.type or "").startswith(_HOSTED)

    def function(self) -> Json:
        if self.type not in (None, "custom"):
            raise unsupported("tools.type", self.type, ": give the tool an input_schema, and no type")
        return {
            "name": self.name,
            "description": self.description,
            "parameters": self.input_schema,
            "strict": self.strict,
        }


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None

    def options(self) -> Json:
        choices = {"auto": "auto", "any": "required", "none": "none", "tool": {"name": self.name}}
        return {"tool_choice": choices[self.type], "parallel_tool_calls": not self.disable_parallel_tool_use}


class Thinking(Body):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = None
    display: str | None = None

    @property
    def effort(self) -> str | None:
        """Open models take a level of effort, and no budget."""
        if self.budget_tokens is None:
            return None
        return next((level for level, most in _EFFORT_BY_BUDGET.items() if self.budget_tokens <= most), "high")


class OutputConfig(Body):
    effort: str | None = None
    format: Json | None = None


class Metadata(pydantic.BaseModel):
    user_id: str | None = None


class CountRequest(GenerationRequest):
    """All of Anthropic's request. /v1/messages/count_tokens takes it as it is, and needs no `max_tokens`."""

    ignored: ClassVar = GenerationRequest.ignored | {
        *("cache_control", "context_management", "diagnostics", "inference_geo", "speed"),
        *("user_profile_id", "workspace_id"),
    }
    neutral: ClassVar = GenerationRequest.neutral | {"mcp_servers": ([],)}
    messages: Items[Message] = Field(min_length=1)
    system: str | Items[Block] | None = None
    max_tokens: int | None = None
    stop_sequences: Items[str] | None = None
    tools: Items[Tool] | None = None
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: Json | None = None
    """The older name of `output_config.format`."""
    metadata: Metadata | None = None
    chat_template_kwargs: Json | None = None

    @property
    def user_names(self) -> list[str | None]:
        return [*super().user_names, self.metadata.user_id if self.metadata else None]

    @property
    def left_out(self) -> list[str]:
        return [kind for kind in _HOSTED if any((tool.type or "").startswith(kind) for tool in self.tools or ())]

    @property
    def thinks(self) -> bool:
        """As at Anthropic, a model thinks only if it is asked to."""
        return self.thinking is not None and self.thinking.type != "disabled"

    @functools.cached_property
    def _turns(self) -> list[Message]:
        """As at Anthropic, messages of one role in a row are one turn."""
        return [
            Message(role=role, content=[block for message in run for block in _blocks(message.content)])
            for role, run in itertools.groupby(self.messages, attrgetter("role"))
        ]

    def prompts(self) -> list[Any]:
        blocks = [each.model_copy(update={"text": _BILLING_LINE.sub("", each.text)}) for each in _blocks(self.system)]
        system = _parts(blocks)
        messages = [{"role": "system", "content": system}] if system else []
        for message in self._turns:
            messages += message.translated()
        return [messages]

    def _continues(self) -> bool:
        """A last message of the assistant's is the start of its answer."""
        last = self._turns[-1]
        return last.role == "assistant" and not any(each.type == "tool_use" for each in _blocks(last.content))

    def options(self) -> Json:
        config = self.output_config or OutputConfig()
        own = {
            "max_tokens": self.max_tokens,
            "stop": self.stop_sequences or None,
            "tools": [tool.function() for tool in self.tools or () if not tool.is_hosted],
            "enable_thinking": self.thinks,
            "reasoning_effort": config.effort or (self.thinking.effort if self.thinking else None),
            "schema": schema_to_follow("output_config.format", config.format or self.output_format),
            "continue_final_message": self._continues() or None,
            "template_options": self.chat_template_kwargs,
        }
        return super().options() | own | (self.tool_choice.options() if self.tool_choice else {})


class MessagesRequest(CountRequest):
    max_tokens: int
