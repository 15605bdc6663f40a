"""The result of a generation."""

from dataclasses import dataclass, field
from typing import Any

from gpuffn.engine.request import TokenLogprob
from gpuffn.text.tools import ToolCall


@dataclass
class Stats:
    """Counts and times of one completion."""

    prompt_tokens: int
    cached_tokens: int = 0
    """This many of the prompt's tokens were in the cache already."""
    prefill_seconds: float = 0.0
    """It took this long to get the first new token."""
    decode_seconds: float = 0.0
    """It took this long from the first new token to the last, the end token included."""
    decode_steps: int = 0
    """This many tokens were drawn in `decode_seconds`."""
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    """This many of the drafted tokens were right."""


@dataclass(frozen=True)
class Completion:
    """A model's answer.

    `text` is the answer alone. In a chat, the thinking is in `reasoning`, and the calls of tools are in `tool_calls`.
    `tokens` are all the new ids, without the end token, and `logprobs` has an entry for each if you asked for those.
    `finish_reason` is "stop", "tool_calls" or "length", or "cancelled" for a stream that was closed early.
    """

    text: str
    tokens: list[int]
    finish_reason: str
    stats: Stats = field(compare=False)
    logprobs: list[TokenLogprob] | None = field(default=None, compare=False)
    reasoning: str | None = None
    tool_calls: list[ToolCall] = field(default_factory=list)

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's turn in OpenAI's form, to append to the conversation."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [call.as_dict() for call in self.tool_calls]
        return message
