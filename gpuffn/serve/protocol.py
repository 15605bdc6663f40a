"""OpenAI's requests and error bodies. A field is either implemented, or harmless, or refused."""

import json
from typing import Any, ClassVar, Literal, Self

import pydantic
from fastapi import Response
from pydantic import Field

from gpuffn.errors import Error

_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


class RequestError(Error):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        kind = _TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error")
        self.status, self.body = status, {"error": {"message": message, "type": kind, "param": param, "code": code}}

    def response(self) -> Response:
        headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(self.status)
        return Response(json.dumps(self.body), self.status, headers, "application/json")


class _Body(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="allow", strict=True)
    neutral: ClassVar[dict[str, tuple[object, ...]]] = {}
    """Fields that are not implemented, with the values at which they change nothing. Null always does."""
    ignored: ClassVar[frozenset[str]] = frozenset()

    @pydantic.model_validator(mode="after")
    def _refuse_the_rest(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            if value is not None and name not in self.ignored and value not in self.neutral.get(name, ()):
                raise RequestError(400, f"{name} = {value!r:.80} is not supported", name, "unsupported_parameter")
        return self


class Message(_Body):
    neutral: ClassVar = {"tool_calls": ([],), "annotations": ([],)}
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[dict[str, Any]]
    name: str | None = None


class JsonSchema(_Body):
    ignored: ClassVar = frozenset({"name", "description", "strict"})
    definition: dict[str, Any] = Field(alias="schema")


class ResponseFormat(_Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def schema_to_follow(self) -> dict[str, Any] | None:
        if self.type != "json_schema":
            return {"type": "object"} if self.type == "json_object" else None
        if not self.json_schema:
            raise RequestError(400, "response_format of type json_schema needs json_schema.schema", "response_format")
        return self.json_schema.definition


class StreamOptions(_Body):
    ignored: ClassVar = frozenset({"include_obfuscation"})
    include_usage: bool | None = None


class GenerationRequest(_Body):
    neutral: ClassVar = {
        **dict.fromkeys(["n", "best_of"], (1,)),
        **dict.fromkeys(["presence_penalty", "frequency_penalty", "top_logprobs"], (0,)),
        **{"echo": (False,), "suffix": ("",), "logit_bias": ({},), "tools": ([],), "modalities": (["text"],)},
        "tool_choice": ("none", "auto"),
    }
    ignored: ClassVar = frozenset(
        {
            "model",
            "user",
            "metadata",
            "store",
            "service_tier",
            "parallel_tool_calls",
            "prompt_cache_key",
            "safety_identifier",
        }
    )
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    ignore_eos: bool | None = None

    def prompts(self) -> list[Any]:
        raise NotImplementedError

    def options(self) -> dict[str, Any]:
        options = self.model_dump(
            include=set(GenerationRequest.model_fields) - {"stream", "stream_options", "response_format"}
        )
        return options | {"schema": self.response_format and self.response_format.schema_to_follow()}

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            return cls.model_validate_json(body)
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            param = ".".join(map(str, first["loc"])) or None
            raise RequestError(400, f"{param or 'The body'}: {first['msg']}", param) from None


class ChatRequest(GenerationRequest):
    neutral: ClassVar = GenerationRequest.neutral | {"logprobs": (False,)}
    messages: list[Message] = Field(min_length=1)
    max_completion_tokens: int | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    continue_final_message: bool | None = None

    def prompts(self) -> list[Any]:
        messages = [
            message.model_dump(include={"role", "content", "name"}, exclude_none=True) for message in self.messages
        ]
        return [[message | {"role": "system"} if message["role"] == "developer" else message for message in messages]]

    def options(self) -> dict[str, Any]:
        limit = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        template = {
            "template_options": self.chat_template_kwargs,
            "continue_final_message": self.continue_final_message,
        }
        return super().options() | {"max_tokens": limit} | template


class CompletionRequest(GenerationRequest):
    prompt: str | list[int] | list[str] | list[list[int]]
    max_tokens: int | None = 16  # OpenAI's default for this route

    def prompts(self) -> list[Any]:
        return (
            list(self.prompt)
            if isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
            else [self.prompt]
        )
