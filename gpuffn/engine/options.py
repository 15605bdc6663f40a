"""The options of a generation."""

import hashlib
import inspect
import secrets
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypedDict, TypeVar

from numpy.typing import ArrayLike

from gpuffn import checks
from gpuffn.checks import Array
from gpuffn.errors import ArgumentError, ArgumentTypeError
from gpuffn.kernels.sampling import Sampling
from gpuffn.text.chat import EFFORTS

F = TypeVar("F", bound=Callable[..., Any])
LogitsHook = Callable[[list[int], Array], ArrayLike | None]
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
MAX_LOGPROBS = 256


class Options(TypedDict, total=False):
    """None, like leaving an option out, means the default.

    max_tokens              The most new tokens. By default, as many as the context has room for.
    temperature             0 is greedy. This and the next four default to the checkpoint's.
    top_k, top_p, min_p     Draw from only the likeliest tokens, as in transformers.
    repetition_penalty      Above 1, it discourages the tokens of the prompt and of the answer so far.
    presence_penalty, frequency_penalty, logit_bias
                            OpenAI's. The two penalties count only new tokens.
    logprobs                Each token comes with its log-probability, and with those of this many of the likeliest.
    seed                    One seed gives one text on one adapter.
    stop, stop_token_ids    A text or a list of texts before which the answer ends, and more end tokens.
    ignore_eos              Go on past the model's own end tokens.
    logits_hook             hook(ids, logits) runs before each draw. It changes the logits, or returns new ones.
    schema                  A JSON schema or a pydantic class that the answer follows.
    cache_salt              Cached prompts are shared only among calls that have the same text here.
    lora                    The name of one of the model's `loras`. The call gets the base with that LoRA alone.

    These need messages:

    tools, tool_choice, parallel_tool_calls
                            OpenAI's. The calls are in the completion's `tool_calls`.
    enable_thinking, reasoning_effort
                            Whether the model thinks first, and how hard, from "none" to "max".
    continue_final_message  The last message is left open, and the model goes on with it.
    template_options        More variables for the chat template.
    """

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | Mapping[str, float] | None
    logprobs: int | None
    seed: int | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool | None
    logits_hook: LogitsHook | None
    schema: Mapping[str, Any] | type | None
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    reasoning_effort: str | None
    cache_salt: str | None
    lora: str | None
    continue_final_message: bool | None
    enable_thinking: bool | None
    template_options: Mapping[str, Any] | None


def takes_options(method: F) -> F:
    """Add the options to a method's docstring, so that `help` lists them."""
    method.__doc__ = f"{inspect.getdoc(method)}\n\nOptions. {inspect.getdoc(Options)}"
    return method


def given_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Refuse unknown options, and drop those that are None."""
    unknown = sorted(set(options) - set(Options.__annotations__), key=str)
    if unknown:
        raise ArgumentTypeError(f"options must be among {', '.join(Options.__annotations__)}, got {unknown}")
    hook = options.get("logits_hook")
    if hook and not callable(hook):
        raise ArgumentTypeError(f"logits_hook must be callable, got {hook!r}")
    return {name: value for name, value in options.items() if value is not None}


def checked_sampling(options: Mapping[str, Any], default: Sampling) -> Sampling:
    values = {**vars(default), "seed": secrets.randbits(64), **options}
    return Sampling(
        temperature=checks.real("temperature", values["temperature"], 0.0),
        top_k=checks.integer("top_k", values["top_k"], 0),
        top_p=checks.real("top_p", values["top_p"], 0.0, 1.0),
        min_p=checks.real("min_p", values["min_p"], 0.0, 1.0),
        seed=checks.integer("seed", values["seed"], -(2**63), 2**64 - 1),
    )


def checked_bias(bias: object, vocabulary: int) -> dict[int, float]:
    if not isinstance(bias, Mapping):
        raise ArgumentTypeError(f"logit_bias must be a mapping from token ids to numbers, got {bias!r:.60}")
    checked = {}
    for key, value in bias.items():
        is_id_as_text = isinstance(key, str) and key.isdecimal() and len(key) < 10  # JSON's keys are always text.
        token = int(key) if is_id_as_text else key
        token = checks.integer("each token in logit_bias", token, 0, vocabulary - 1)
        checked[token] = checks.real(f"logit_bias[{key!r}]", value, -100.0, 100.0)
    return checked


def checked_stop(stop: object) -> list[str]:
    strings = [stop] if isinstance(stop, str) else stop
    if not isinstance(strings, Sequence) or not all(isinstance(each, str) for each in strings):
        raise ArgumentTypeError(f"stop must be text or a list of texts, got {stop!r:.60}")
    if len(strings) > MAX_STOP_STRINGS or not all(0 < len(each) <= MAX_STOP_LENGTH for each in strings):
        raise ArgumentError(
            f"stop must be at most {MAX_STOP_STRINGS} texts of 1 to {MAX_STOP_LENGTH} characters, got {stop!r:.60}"
        )
    return list(strings)


def salt_of(options: Mapping[str, Any]) -> bytes:
    if "cache_salt" not in options:
        return b""
    return hashlib.sha256(checks.text("cache_salt", options["cache_salt"]).encode()).digest()


def unknown_lora(name: object, known: Collection[str]) -> ArgumentError:
    if not known:
        return ArgumentError(f"lora must name a LoRA, and this model was loaded with no named ones, got {name!r:.60}")
    return ArgumentError(f"lora must be one of {', '.join(map(repr, known))}, got {name!r:.60}")


def template_variables(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the chat template's variables, but for the level of `reasoning_effort`, which depends on the template."""
    variables = options.get("template_options", {})
    if not isinstance(variables, Mapping) or {"self", "messages", "add_generation_prompt"} & set(variables):
        raise ArgumentTypeError(
            f"template_options must be a mapping of a template's own variables, got {variables!r:.60}"
        )
    if "reasoning_effort" in options:
        effort = checks.choice("reasoning_effort", options["reasoning_effort"], EFFORTS)
        variables = {"enable_thinking": effort != "none", **variables}
    given = {key: options[key] for key in ("enable_thinking", "continue_final_message") if key in options}
    return {**variables, **given}
