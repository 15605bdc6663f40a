"""What OpenAI's requests and errors have in common. A field is either implemented, or harmless, or refused."""

import json
from typing import Any, ClassVar, Self

import pydantic
from fastapi import Response

from gpuffn.errors import ArgumentError, Error

_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


class RequestError(Error):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        kind = _TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error")
        self.status, self.body = status, {"error": {"message": message, "type": kind, "param": param, "code": code}}

    @classmethod
    def from_failure(cls, error: Exception) -> "RequestError":
        """For what ended a request once it was running."""
        if isinstance(error, RequestError):
            return error
        message = str(error) if isinstance(error, Error) else "The model failed. The server's log has the cause."
        return cls(400 if isinstance(error, ArgumentError) else 500, message)

    def response(self) -> Response:
        headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(self.status)
        return Response(json.dumps(self.body), self.status, headers, "application/json")


def unsupported(name: str, value: object, advice: str = "") -> RequestError:
    return RequestError(400, f"{name} = {value!r:.80} is not supported{advice}", name, "unsupported_parameter")


def server_sent(body: object, name: str = "") -> str:
    return f"event: {name}\n" * bool(name) + f"data: {json.dumps(body)}\n\n"


class Body(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="allow", strict=True)
    neutral: ClassVar[dict[str, tuple[object, ...]]] = {}
    """Fields that are not implemented, with the values at which they change nothing. Null always does."""
    ignored: ClassVar[frozenset[str]] = frozenset()

    @pydantic.model_validator(mode="after")
    def _refuse_the_rest(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            if value is not None and name not in self.ignored and value not in self.neutral.get(name, ()):
                raise unsupported(name, value)
        return self

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            return cls.model_validate_json(body)
        except pydantic.ValidationError as error:
            first = max(error.errors(), key=lambda each: len(each["loc"]))  # of a union's members, the nearest
            param = ".".join(map(str, first["loc"])) or None
            raise RequestError(400, f"{param or 'The body'}: {first['msg']}", param) from None


def schema_to_follow(name: str, format: dict[str, Any] | None) -> Any:
    """From the chat API's `response_format`, or the Responses API's `text.format`."""
    kind = (format or {}).get("type", "text")
    if kind in ("text", "json_object"):
        return {"type": "object"} if kind == "json_object" else None
    described = format and format.get("json_schema", format)
    if kind != "json_schema" or not isinstance(described, dict) or described.get("schema") is None:
        raise RequestError(400, f"{name} must be of the type text, json_object, or json_schema with a schema", name)
    return described["schema"]


class GenerationRequest(Body):
    ignored: ClassVar = frozenset(
        {"model", "metadata", "store", "service_tier", "prompt_cache_key", "prompt_cache_retention", "verbosity"}
    )
    passed_on: ClassVar = ("temperature", "top_p", "seed", "min_p", "repetition_penalty", "ignore_eos", "logit_bias")
    """The fields that are options of `generate` just as they are."""
    stream: bool | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    ignore_eos: bool | None = None
    user: str | None = None
    safety_identifier: str | None = None
    cache_salt: str | None = None

    def prompts(self) -> list[Any]:
        raise NotImplementedError

    def options(self) -> dict[str, Any]:
        names = *self.passed_on, "presence_penalty", "frequency_penalty"
        return {name: getattr(self, name) for name in names} | {"top_k": 0 if self.top_k == -1 else self.top_k}

    def sequences(self, key: int) -> list[tuple[Any, dict[str, Any]]]:
        """A prompt and its options for each answer. They share a cache only within the API key, and within the user."""
        options = self.options() | {"cache_salt": json.dumps([key, self.user, self.safety_identifier, self.cache_salt])}
        seeds = [
            self.seed if self.seed is None or not index else (self.seed + index) % 2**64
            for index in range(self.choices)
        ]
        return [(prompt, options | {"seed": seed}) for prompt in self.prompts() for seed in seeds]

    @property
    def choices(self) -> int:
        """For each prompt."""
        return 1


class ToolFields(Body):
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    def chat_options(self) -> dict[str, Any]:
        options = {name: getattr(self, name) for name in ("tools", "tool_choice", "parallel_tool_calls")}
        return options | {"template_options": self.chat_template_kwargs}
