"""A request that draws new tokens, and turns them into text until something ends it."""

import time
from collections.abc import Collection, Sequence

import numpy as np

from gpuffn import checks
from gpuffn.checks import Array
from gpuffn.engine.completion import Completion, Stats
from gpuffn.engine.images import ImageSpans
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
        *,
        penalties: Penalties = Penalties(),  # noqa: B008 (immutable)
        end_tokens: Collection[int] = (),
        text: TextStream | None = None,
        parser: StoppingParser | None = None,
        hook: LogitsHook | None = None,
        constraint: Constraint | None = None,
        logprobs: int | None = None,
        stable: int = 0,
        salt: bytes = b"",
        images: ImageSpans = Request.images,
        lora: str | None = None,
    ) -> None:
        # The history has every token drawn, even after the end: the cache may have been fed those.
        super().__init__(list(prompt), max_positions=limit - 1, stable=stable, salt=salt)
        self.images = images
        self.lora = lora
        self.sampling = sampling
        self.logprobs = logprobs
        self.is_plain = penalties.are_off and not constraint
        self.reads_logits = hook is not None
        self.finish_reason = "length" if limit <= len(prompt) else None
        self._penalties = penalties
        self._tally: Tally | None = None
        self._end_tokens = end_tokens
        self._hook = hook
        self._constraint = constraint
        self._text = text
        self._parser = parser
        self.tokens: list[int] = []
        self.pieces: list[Piece] = []
        self.reasoning_tokens = 0
        """The last piece of reasoning ended after this many new tokens."""
        self.token_logprobs: dict[int, TokenLogprob] = {}
        """The keys are places among the new tokens. The end token has an entry too."""
        self.read_tokens: int | None = None
        """A stream had this many tokens when it was last read."""
        self.stats = Stats(len(prompt))
        self._started: float | None = None

    @property
    def limit(self) -> int:
        """The most tokens that the sequence may have, its prompt included."""
        return self.max_positions + 1

    def limit_to(self, length: int) -> None:
        self.max_positions = min(self.max_positions, length - 1)

    @property
    def has_end_token(self) -> bool:
        """Whether an end token ended the generation."""
        after_tokens = self.prompt_length + len(self.tokens)
        if not self.finish_reason or after_tokens >= len(self.history):
            return False
        return self.history[after_tokens] in self._end_tokens

    @property
    def stop_string(self) -> str | None:
        """The stop string that ended the generation, if one did."""
        found = (each.stop_string for each in (self._text, self._parser) if each and each.stopped)
        return next(found, None)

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
            self.stats.cached_tokens = cached
            self._started = time.perf_counter()

    def settings(self, position: int) -> bytes:
        return self.sampling.words(position + 1 - self.prompt_length)

    def edits(self, drafts: Sequence[int]) -> Array | None:
        if self._penalties.are_off:
            return None
        # The tally is put aside while it changes, so that after Ctrl-C the count starts again.
        tally = self._tally or Tally(self._penalties)
        self._tally = None
        tally.count(self.history[self.prompt_length + tally.length :])
        edits = tally.edits(drafts, with_bans=not self._hook)
        self._tally = tally
        return edits

    def mask(self) -> bytes | None:
        if not self._constraint or self.finish_reason:
            return None
        try:
            return self._constraint.mask(self.tokens)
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
        self.has_output = True
        elapsed = time.perf_counter() - self._started
        if self.tokens:
            self.stats.decode_seconds = elapsed - self.stats.prefill_seconds
            self.stats.decode_steps = len(self.tokens)
        else:
            self.stats.prefill_seconds = elapsed
        if reason := self._extend(output.token, self.tokens, self.pieces):
            self.finish_reason = reason
            self._constraint = None
            self._tally = None

    def _extend(self, token: int, tokens: list[int], pieces: list[Piece]) -> str | None:
        """Add `token` to `tokens`, and its text to `pieces`. Return the reason why the sequence ends there, if it does."""
        is_end_token = token in self._end_tokens
        is_last = self.prompt_length + len(tokens) + 1 == self.limit
        has_stopped = is_end_token
        if not is_end_token:
            tokens.append(token)
        if self._text:
            text = "" if is_end_token else self._text.push(token)
            if is_end_token or is_last:
                text += self._text.flush()
            has_stopped = has_stopped or self._text.stopped
            if self._parser:
                try:
                    new_pieces = self._parser.feed(text, final=has_stopped or is_last, is_cut=not is_end_token)
                except FileError as error:
                    self.cancel(error)
                else:
                    pieces += new_pieces
                    has_stopped = has_stopped or self._parser.stopped
                    if any(piece.kind == "reasoning" for piece in new_pieces):
                        self.reasoning_tokens = len(tokens)
            elif text:
                pieces.append(Piece("text", text))
        if has_stopped:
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
        tokens: list[int] = []
        pieces: list[Piece] = []
        reason = None
        for token in self.history[self.prompt_length :]:
            reason = reason or self._extend(token, tokens, pieces)
        self.tokens = tokens
        self.pieces = pieces
        self.finish_reason = self.finish_reason or reason

    def on_logits(self, position: int, logits: Array) -> Array | None:
        """A hook that fails ends this sequence alone; its exception goes to whoever wants the result."""
        (row,) = logits
        if not self._hook or position != len(self.history) - 1:
            return None
        if not np.isfinite(row.max()):
            return None  # The sampler reports a NaN, and no hook can hide it.
        row[self._penalties.banned(len(self.history) - self.prompt_length)] = -np.inf
        try:
            changed = self._hook(list(self.history), row)
            if changed is not None:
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
        # Another thread may still be adding to these lists.
        tokens = list(self.tokens)
        pieces = list(self.pieces)
        finish_reason = self.finish_reason or "cancelled"
        logprobs = None
        if self.logprobs is not None:
            logprobs = [self.token_logprobs[index] for index in range(len(tokens))]
        return Completion(
            text="".join(piece.value for piece in pieces if piece.kind == "text"),
            tokens=tokens,
            finish_reason=finish_reason,
            stats=self.stats,
            logprobs=logprobs,
            reasoning="".join(piece.value for piece in pieces if piece.kind == "reasoning") or None,
            tool_calls=[piece.value for piece in pieces if piece.kind == "call"],
        )
