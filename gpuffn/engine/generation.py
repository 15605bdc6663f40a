"""One sequence as it is generated, and what it ends as."""

import time
from collections.abc import Collection, Sequence

import numpy as np

from gpuffn import checks
from gpuffn.checks import Array
from gpuffn.engine.completion import Completion, Stats
from gpuffn.engine.options import LogitsHook
from gpuffn.engine.penalties import Penalties, Tally
from gpuffn.engine.request import Output, Request, TokenLogprob
from gpuffn.engine.schema import Constraint
from gpuffn.errors import ArgumentError, FileError
from gpuffn.kernels.sampling import Sampling
from gpuffn.text.replies import Piece
from gpuffn.text.stops import StoppingParser
from gpuffn.text.stream import TextStream

_UNREAD_TOKENS = 16


class Generation(Request):
    def __init__(
        self,
        prompt: Sequence[int],
        limit: int,
        sampling: Sampling,
        penalties: Penalties = Penalties(),  # noqa: B008 (immutable)
        end_tokens: Collection[int] = (),
        text: TextStream | None = None,
        parser: StoppingParser | None = None,
        hook: LogitsHook | None = None,
        constraint: Constraint | None = None,
        logprobs: int | None = None,
        stable: int = 0,
        salt: bytes = b"",
    ) -> None:
        # Its history has every token drawn, even after the end: the cache may have been fed those.
        super().__init__(list(prompt), limit - 1, stable, salt)
        self.prompt_length, self.sampling, self.logprobs = len(prompt), sampling, logprobs
        self._penalties, self._end_tokens, self._hook, self._constraint = penalties, end_tokens, hook, constraint
        self._text, self._parser = text, parser
        self._tally: Tally | None = None
        self.is_plain, self.reads_logits = penalties.are_off and not constraint, hook is not None
        self.tokens: list[int] = []
        self.pieces: list[Piece] = []
        self.reasoning_tokens = 0
        """Up to the last piece of reasoning."""
        self.token_logprobs: dict[int, TokenLogprob] = {}
        """By their places among the new tokens. The end token has one too."""
        self.finish_reason = "length" if limit <= len(prompt) else None
        self.read_tokens: int | None = None
        """For a stream, how many tokens there were when it was last read."""
        self.stats = Stats(len(prompt))
        self._started: float | None = None

    @property
    def limit(self) -> int:
        """The most tokens, with the prompt."""
        return self.max_positions + 1

    def limit_to(self, length: int) -> None:
        self.max_positions = min(self.max_positions, length - 1)

    @property
    def has_end_token(self) -> bool:
        """Whether one of those ended it."""
        return bool(self.finish_reason) and any(
            each in self._end_tokens for each in self.history[self.prompt_length + len(self.tokens) :][:1]
        )

    @property
    def is_paused(self) -> bool:
        """A stream that nobody reads is not run far ahead, and gives up its place to others."""
        return self.read_tokens is not None and len(self.tokens) - self.read_tokens >= _UNREAD_TOKENS

    @property
    def takes_drafts(self) -> bool:
        """A hook and a grammar must see each token before the next is drawn."""
        return self.has_output and not (self.reads_logits or self._constraint or self.is_retry or self.finish_reason)

    def begin(self, cached: int) -> None:
        if self._started is None:
            self._started, self.stats.cached_tokens = time.perf_counter(), cached

    def settings(self, position: int) -> bytes:
        return self.sampling.words(position + 1 - self.prompt_length)

    def edits(self, drafts: Sequence[int]) -> Array | None:
        if self._penalties.are_off:
            return None
        # It is put aside while it changes, so that after Ctrl-C the count starts again.
        tally = self._tally or Tally(self._penalties)
        self._tally = None
        tally.count(self.history[self.prompt_length + tally.length :])
        edits = tally.edits(drafts, with_bans=not self._hook)
        self._tally = tally
        return edits

    def mask(self) -> bytes | None:
        try:
            return self._constraint.mask(self.tokens) if self._constraint and not self.finish_reason else None
        except ArgumentError as error:
            self.cancel(error)
            return None

    def count_drafts(self, drafted: int, accepted: int) -> None:
        self.stats.drafted_tokens += drafted
        self.stats.accepted_tokens += accepted

    def accept(self, output: Output) -> None:
        if output.logprob:
            self.token_logprobs[len(self.history) - self.prompt_length] = output.logprob
        self.history.append(output.token)
        if self.finish_reason:
            return
        assert self._started is not None
        elapsed, self.has_output = time.perf_counter() - self._started, True
        if self.tokens:
            self.stats.decode_seconds, self.stats.decode_steps = elapsed - self.stats.prefill_seconds, len(self.tokens)
        else:
            self.stats.prefill_seconds = elapsed
        if reason := self._extend(output.token, self.tokens, self.pieces):
            self.finish_reason = reason
            self._constraint = self._tally = None

    def _extend(self, token: int, tokens: list[int], pieces: list[Piece]) -> str | None:
        """Returns the reason for which the sequence ends there, if it does."""
        ended, is_last = token in self._end_tokens, self.prompt_length + len(tokens) + 1 == self.limit
        if not ended:
            tokens.append(token)
        if self._text:
            text = "" if ended else self._text.push(token)
            if ended or is_last:
                text += self._text.flush()
            ended |= self._text.stopped
            try:
                known = len(pieces)
                if self._parser:
                    is_cut = token not in self._end_tokens
                    pieces += self._parser.feed(text, final=ended or is_last, is_cut=is_cut)
                    ended |= self._parser.stopped
                elif text:
                    pieces.append(Piece("text", text))
                if any(piece.kind == "reasoning" for piece in pieces[known:]):
                    self.reasoning_tokens = len(tokens)
            except FileError as error:
                self.cancel(error)
        if ended:
            return "tool_calls" if any(piece.kind == "call" for piece in pieces) else "stop"
        return "length" if is_last else None

    def repair(self) -> None:
        """Work the text out again from the history, since Ctrl-C may have cut `accept` short."""
        if self.finish_reason:
            return
        if self._text:
            self._text.restart()
        if self._parser:
            self._parser.restart()
        tokens, pieces, reason = list[int](), list[Piece](), None
        for token in self.history[self.prompt_length :]:
            reason = reason or self._extend(token, tokens, pieces)
        self.tokens, self.pieces = tokens, pieces
        self.finish_reason = self.finish_reason or reason

    def on_logits(self, position: int, logits: Array) -> Array | None:
        """A hook that fails ends this sequence alone; its exception goes to whoever wants the result."""
        (row,) = logits
        if not self._hook or not np.isfinite(row.max()) or position != len(self.history) - 1:
            return None  # the sampler reports a NaN, and no hook can hide it
        row[self._penalties.banned(len(self.history) - self.prompt_length)] = -np.inf
        try:
            if (changed := self._hook(list(self.history), row)) is not None:
                values = checks.array("the result of logits_hook", changed)
                checks.same_shape("the result of logits_hook", values.shape, row.shape)
                row = values.astype(np.float32)
            if not np.isfinite(row.max()):
                raise ArgumentError(f"logits_hook must leave a finite largest logit, got {row.max()}")
        except Exception as error:
            self.cancel(error)
            return None
        return np.asarray(row[None])

    def completion(self) -> Completion:
        if self.error:
            raise self.error
        tokens, pieces, reason = list(self.tokens), list(self.pieces), self.finish_reason or "cancelled"
        logprobs = None if self.logprobs is None else [self.token_logprobs[index] for index in range(len(tokens))]
        text, reasoning, calls = (
            [value for kind, value in pieces if kind == each] for each in ("text", "reasoning", "call")
        )
        return Completion("".join(text), tokens, reason, self.stats, logprobs, "".join(reasoning) or None, calls)
