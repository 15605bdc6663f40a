"""What the APIs' requests and errors have in common. A field is either implemented, or harmless, or refused."""

import json
from typing import Annotated, Any, ClassVar, Self, TypeVar

import pydantic
import pydantic_core

from gpuffn.errors import ArgumentError, Error
from gpuffn.serve.json_text import path_of_infinity

T = TypeVar("T")
Items = Annotated[list[T], pydantic.Field(fail_fast=True)]
"""A list that is checked only up to its first fault. An error for each of a million members would take gigabytes."""
_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_FORMAT_KEYS = {"type", "json_schema", "schema", "name", "description", "strict"}


class RequestError(Error):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        kind = _TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error")
        self.status = status
        self.code = code
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}

    @classmethod
    def from_failure(cls, error: Exception) -> "RequestError":
        """For what ended a request once it was running."""
        if isinstance(error, RequestError):
            return error
        message = str(error) if isinstance(error, Error) else "The model failed. The server's log has the cause."
        return cls(400 if isinstance(error, ArgumentError) else 500, message)


def unsupported(name: str, value: object, advice: str = "") -> RequestError:
    return RequestError(400, f"{name} = {value!r:.80} is not supported{advice}", name, "unsupported_parameter")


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
            fields = pydantic_core.from_json(body)
        except ValueError as error:
            raise RequestError(400, f"The body must be JSON: {error}") from None
        if path := path_of_infinity(fields):
            name = ".".join(path)
            raise RequestError(400, f"{name:.200} must be a finite number that a double can hold", name[:200])
        try:
            return cls.model_validate(fields)
        except pydantic.ValidationError as error:
            first = max(error.errors(), key=lambda each: len(each["loc"]))  # of a union's members, the nearest
            param = ".".join(map(str, first["loc"])) or None
            raise RequestError(400, f"{param or 'The body'}: {first['msg']}", param) from None


def schema_to_follow(name: str, format: dict[str, Any] | None) -> Any:
    """From the chat API's `response_format`, or the Responses API's `text.format`."""
    format = {key: value for key, value in (format or {}).items() if value is not None}
    if unknown := sorted(format.keys() - _FORMAT_KEYS):
        raise unsupported(f"{name}.{unknown[0]}", format[unknown[0]])
    kind = format.get("type", "text")
    described = format.get("json_schema", format)
    if isinstance(described, dict):
        schema = described.get("schema", format.get("schema"))
        if kind == "text" and schema is None:
            return None
        if kind == "json_object":  # llama.cpp lets this type have a schema too.
            return {"type": "object"} if schema in (None, {}) else schema
        if kind == "json_schema" and schema is not None:
            return schema
    raise RequestError(
        400, f"{name} must be of the type text with no schema, json_object, or json_schema with a schema", name
    )


class PromptCacheOptions(Body):
    ignored: ClassVar = frozenset({"mode", "ttl", "comparison_response_id"})
    neutral: ClassVar = {"prewarm": (False,)}


class ModelRequest(Body):
    model: str | None = None


class GenerationRequest(ModelRequest):
    """The one request that every API's is translated into: `sequences` gives its prompts, and `generate`'s options."""

    ignored: ClassVar = frozenset(
        {"metadata", "client_metadata", "store", "service_tier", "verbosity"}
        | {"prompt_cache_retention", "cache_prompt", "keep_alive", "id_slot", "prediction"}
        # Each of these only tunes a sampler that must be off.
        | {"mirostat_tau", "mirostat_eta", "dynatemp_exponent", "xtc_threshold"}
        | {"dry_base", "dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers"}
    )
    neutral: ClassVar = {
        "typical_p": (1,),
        "mirostat": (0,),
        "dynatemp_range": (0,),
        "xtc_probability": (0,),
        "dry_multiplier": (0,),
        "min_keep": (0,),
        "n_probs": (0,),
        "grammar": ("",),
        "timings_per_token": (False,),
        "return_progress": (False,),
        "min_tokens": (0,),
        "length_penalty": (1,),
        "use_beam_search": (False,),
        "skip_special_tokens": (True,),
    }
    passed_on: ClassVar = ("temperature", "top_p", "seed", "min_p", "ignore_eos", "logit_bias")
    """The fields that are options of `generate` just as they are."""
    stream: bool | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    repeat_penalty: float | None = None
    """llama.cpp's name for the same."""
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    ignore_eos: bool | None = None
    user: str | None = None
    safety_identifier: str | None = None
    cache_salt: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_options: PromptCacheOptions | None = None

    @property
    def user_names(self) -> list[str | None]:
        return [self.user, self.safety_identifier, self.cache_salt, self.prompt_cache_key]

    @property
    def left_out(self) -> list[str]:
        """The kinds of hosted tools that it has, which the model does not see."""
        return []

    def prompts(self) -> list[Any]:
        raise NotImplementedError

    def options(self) -> dict[str, Any]:
        names = *self.passed_on, "presence_penalty", "frequency_penalty"
        penalties = {self.repetition_penalty, self.repeat_penalty} - {None}
        if len(penalties) > 1:
            raise RequestError(400, "repeat_penalty is repetition_penalty, so they must not differ", "repeat_penalty")
        return {name: getattr(self, name) for name in names} | {
            "top_k": 0 if self.top_k == -1 else self.top_k,
            "repetition_penalty": next(iter(penalties), None),
        }

    def sequences(self, key: int) -> list[tuple[Any, dict[str, Any]]]:
        """A prompt and its options for each answer. They share a cache only within the API key, and within the user."""
        options = self.options() | {"cache_salt": json.dumps([key, *self.user_names])}
        seeds = [
            self.seed if self.seed is None or not index else (self.seed + index) % 2**64
            for index in range(self.choices)
        ]
        return [(prompt, options | {"seed": seed}) for prompt in self.prompts() for seed in seeds]

    @property
    def prompt_count(self) -> int:
        return 1

    @property
    def choices(self) -> int:
        """For each prompt."""
        return 1


class ToolFields(Body):
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    def chat_options(self) -> dict[str, Any]:
        options = {name: getattr(self, name) for name in ("tool_choice", "parallel_tool_calls")}
        return options | {"template_options": self.chat_template_kwargs}
