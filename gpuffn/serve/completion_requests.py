"""The requests of /v1/chat/completions and /v1/completions."""

from typing import Any, ClassVar, Literal

import pydantic
from pydantic import Field

from gpuffn.serve.protocol import Body, GenerationRequest, Items, RequestError, ToolFields, schema_to_follow

MAX_CHOICES = 128


class Message(pydantic.BaseModel):
    """Clients send an earlier turn back with whatever they keep in it, so other keys are passed over."""

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | Items[dict[str, Any]] | None = None
    name: str | None = None
    tool_calls: Items[dict[str, Any]] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    refusal: str | None = None
    audio: None = None
    function_call: dict[str, Any] | None = None


class StreamOptions(Body):
    ignored: ClassVar = frozenset({"include_obfuscation"})
    include_usage: bool | None = None


class ChoicesRequest(GenerationRequest):
    neutral: ClassVar = GenerationRequest.neutral | {
        **{"best_of": (1,), "suffix": ("",), "modalities": (["text"],), "echo": (False,), "top_logprobs": (0,)},
        **{"tools": ([],), "functions": ([],), "tool_choice": ("none", "auto"), "function_call": ("none", "auto")},
        "parallel_tool_calls": (True, False),
    }
    stream_options: StreamOptions | None = None
    response_format: dict[str, Any] | None = None
    n: int | None = Field(None, ge=1, le=MAX_CHOICES)
    max_tokens: int | None = None
    stop: str | Items[str] | None = None

    @property
    def choices(self) -> int:
        return self.n or 1

    def options(self) -> dict[str, Any]:
        stop = [self.stop] if isinstance(self.stop, str) else self.stop
        return super().options() | {
            "max_tokens": None if self.max_tokens == -1 else self.max_tokens,
            "stop": list(filter(None, stop or ())) or None,
            "schema": schema_to_follow("response_format", self.response_format),
        }


class ChatRequest(ChoicesRequest, ToolFields):
    messages: Items[Message] = Field(min_length=1)
    tools: Items[dict[str, Any]] | None = None
    max_completion_tokens: int | None = None
    continue_final_message: bool | None = None
    reasoning_effort: str | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None

    def prompts(self) -> list[Any]:
        return [[message.model_dump(exclude_none=True) for message in self.messages]]

    def options(self) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise RequestError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        options = super().options() | self.chat_options()
        if self.max_completion_tokens not in (None, -1):
            options["max_tokens"] = self.max_completion_tokens
        return options | {
            "tools": self.tools,
            "continue_final_message": self.continue_final_message,
            "reasoning_effort": self.reasoning_effort,
            "logprobs": (self.top_logprobs or 0) if self.logprobs else None,
        }


class CompletionRequest(ChoicesRequest):
    prompt: str | Items[int] | Items[str] | Items[Items[int]]
    max_tokens: int | None = 16  # OpenAI's default for this route
    logprobs: int | None = None
    echo: bool | None = None

    def prompts(self) -> list[Any]:
        are_several = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        return list(self.prompt) if are_several else [self.prompt]

    @property
    def prompt_count(self) -> int:
        return len(self.prompts())

    def options(self) -> dict[str, Any]:
        return super().options() | {"logprobs": self.logprobs}
