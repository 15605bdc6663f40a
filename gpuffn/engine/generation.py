"""One sequence as it is generated, and what it ends as."""

import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np

from gpuffn import checks
from gpuffn.checks import Array
from gpuffn.engine.options import LogitsHook
from gpuffn.errors import ArgumentError
from gpuffn.kernels.sampling import Sampling
from gpuffn.text.stream import TextStream

_UNREAD_TOKENS = 16


@dataclass
class Stats:
    prompt_tokens: int
    cached_tokens: int = 0
    """Of the prompt's, those that were in the cache already."""
    prefill_seconds: float = 0.0
    """Until the first new token."""
    decode_seconds: float = 0.0
    """From the first new token to the last, the end token included."""
    decode_steps: int = 0


@dataclass(frozen=True)
class Completion:
    text: str
    tokens: list[int]
    """The new ids, without the end token."""
    finish_reason: str
    """"stop" or "length"; "cancelled" for a stream that was closed early."""
    stats: Stats = field(compare=False)


class Generation:
    def __init__(
        self,
        prompt: Sequence[int],
        limit: int,
        sampling: Sampling,
        end_tokens: Collection[int],
        text: TextStream | None,
        hooks: Sequence[LogitsHook],
        stable: int,
    ) -> None:
        self.history = list(prompt)
        """The prompt and every token drawn since, even after the end: the cache may have been fed those."""
        self.prompt_length, self.limit, self.sampling, self.hooks = len(prompt), limit, sampling, hooks
        self.stable = stable
        """How much of the prompt the next turn of a conversation can be trusted to repeat."""
        self._end_tokens, self._text = end_tokens, text
        self.tokens: list[int] = []
        self.pieces: list[str] = []
        self.finish_reason: str | None = "length" if limit <= len(prompt) else None
        self.error: Exception | None = None
        self.read_tokens: int | None = None
        """For a stream, how many tokens there were when it was last read."""
        self.stats = Stats(len(prompt))
        self._started: float | None = None

    @property
    def is_paused(self) -> bool:
        """A stream that nobody reads is not run far ahead, and gives up its slot to others."""
        return self.read_tokens is not None and len(self.tokens) - self.read_tokens >= _UNREAD_TOKENS

    def begin(self, cached: int) -> None:
        if self._started is None:
            self._started, self.stats.cached_tokens = time.perf_counter(), cached

    def accept(self, token: int) -> None:
        self.history.append(token)
        if self.finish_reason:
            return
        assert self._started is not None
        elapsed = time.perf_counter() - self._started
        if self.tokens:
            self.stats.decode_seconds, self.stats.decode_steps = elapsed - self.stats.prefill_seconds, len(self.tokens)
        else:
            self.stats.prefill_seconds = elapsed
        self.finish_reason = self._extend(token, self.tokens, self.pieces)

    def _extend(self, token: int, tokens: list[int], pieces: list[str]) -> str | None:
        """Returns the reason for which the sequence ends there, if it does."""
        ended, is_last = token in self._end_tokens, self.prompt_length + len(tokens) + 1 == self.limit
        if not ended:
            tokens.append(token)
        if self._text:
            piece = "" if ended else self._text.push(token)
            if ended or is_last:
                piece += self._text.flush()
            pieces += [piece] if piece else []
            ended |= self._text.stopped
        return "stop" if ended else "length" if is_last else None

    def repair(self) -> None:
        """Work the text out again from the history, since Ctrl-C may have cut `accept` short."""
        if self.finish_reason:
            return
        if self._text:
            self._text.restart()
        tokens, pieces, reason = list[int](), list[str](), None
        for token in self.history[self.prompt_length :]:
            reason = self._extend(token, tokens, pieces)
        self.tokens, self.pieces = tokens, pieces
        self.finish_reason = self.finish_reason or reason

    def cancel(self, error: Exception | None = None) -> None:
        if not self.finish_reason:
            self.finish_reason, self.error = "cancelled", error

    def apply_hooks(self, logits: Array) -> Array:
        """A hook that fails ends this sequence alone; its exception goes to whoever wants the result."""
        if not np.isfinite(logits.max()):
            return logits  # the sampler reports it, and no hook can hide it
        try:
            for hook in self.hooks:
                if (changed := hook(list(self.history), logits)) is not None:
                    values = checks.array("the result of logits_hook", changed)
                    checks.same_shape("the result of logits_hook", values.shape, logits.shape)
                    logits = values.astype(np.float32)
            if not np.isfinite(logits.max()):
                raise ArgumentError(f"logits_hook must leave a finite largest logit, got {logits.max()}")
        except Exception as error:
            self.cancel(error)
        return logits

    def completion(self) -> Completion:
        if self.error:
            raise self.error
        return Completion("".join(self.pieces), list(self.tokens), self.finish_reason or "cancelled", self.stats)
