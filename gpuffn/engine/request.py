"""What the engine runs: a sequence of tokens, and what is wanted of their logits."""

from collections.abc import Container, Sequence
from typing import NamedTuple

import numpy as np

from gpuffn.checks import Array
from gpuffn.engine.images import ImageSpans
from gpuffn.kernels.sampling import Sampling


class TokenLogprob(NamedTuple):
    token: int
    logprob: float
    top: list[tuple[int, float]]
    """These are the likeliest tokens and their log-probabilities, the likeliest first."""


class Output(NamedTuple):
    """What comes of one position's logits."""

    token: int
    logprob: TokenLogprob | None = None


class Request:
    """The scheduler and the sampler know requests only by this class. A subclass says what becomes of the outputs."""

    sampling = Sampling()
    images = ImageSpans()
    lora: str | None = None
    """The name of the LoRA that the request is computed with. With None, it gets the model as that was loaded."""
    logprobs: int | None = None
    """Each output lists this many of the likeliest tokens. With None, it has no log-probabilities at all."""
    is_plain = True
    """The request has no edits and no mask."""
    reads_logits = False
    """The logits are brought to the host, for `on_logits`."""
    shows_nan = False
    """Logits that are NaN are a result, and not an error."""
    is_tentative = False
    """The last tokens are guesses, which a later request will overwrite."""
    message_ends: Container[int] | None = None
    """These tokens end a message. With them, the request reuses only whole messages, or a whole earlier prompt.

    That is for requests of strangers who have one salt: the work that is saved must not tell how far a guess was right.
    """

    def __init__(self, history: list[int], max_positions: int, stable: int = 0, salt: bytes = b"") -> None:
        self.history = history
        """The history has the prompt, and then the tokens that have been drawn."""
        self.max_positions = max_positions
        """At most this many tokens go through the model."""
        self.prompt_length = len(history)
        self.answer_start = len(history) - 1
        """Outputs are wanted from this position on. The tokens before it only fill the cache."""
        self.stable = stable
        """A later request is likely to repeat this many of the first tokens."""
        self.salt = salt
        """The cache is shared only among requests that have the same salt."""
        self.drafts: list[int] = []
        """The next step tries these guesses at the next tokens."""
        self.is_retry = False
        """The request met a NaN, and is computed again with nothing from the cache."""
        self.has_output = False
        self.finish_reason: str | None = None
        self.error: Exception | None = None

    @property
    def cache_scope(self) -> bytes:
        """Only requests of one scope share the cache. No salt spells a LoRA's scope, since a salt is a hash."""
        return self.salt if self.lora is None else repr((self.salt, self.lora)).encode()

    @property
    def is_paused(self) -> bool:
        return False

    @property
    def first_output(self) -> int:
        """The first position whose output is still needed."""
        return len(self.history) - 1

    def identities(self, start: int, stop: int) -> list[int]:
        """Return a slice of the history as the cache knows it. All images have the same ids, but differ here."""
        tokens = self.history[start:stop]
        return self.images.identified(tokens, start) if self.images else tokens

    def whole_messages(self, length: int) -> int:
        """Round `length` down to the end of a message, if the request may reuse only whole messages."""
        if self.message_ends is not None:
            while length and self.history[length - 1] not in self.message_ends:
                length -= 1
        return length

    def begin(self, cached: int) -> None:
        """The scheduler calls this when it admits the request, with the number of tokens found in the cache."""

    def settings(self, position: int) -> bytes:
        """Return the sampler's settings for the output at `position`."""
        return self.sampling.words(0)

    def edits(self, drafts: Sequence[int]) -> Array | None:
        """Return the changes to the logits that follow the history and then `drafts`."""
        return None

    def mask(self) -> bytes | None:
        """Return a bit for each token, which is set if that token may come next."""
        return None

    def on_logits(self, position: int, logits: Array) -> Array | None:
        """Look at the rows of logits from `position` on. A result takes their place."""
        return None

    def accept(self, output: Output) -> None:
        """Take the next output."""
        raise NotImplementedError

    def count_drafts(self, drafted: int, accepted: int) -> None:
        """The scheduler calls this after each step that has checked drafts."""

    def repair(self) -> None:
        """Make the request consistent again, since Ctrl-C may have cut `accept` short."""

    def cancel(self, error: Exception | None = None) -> None:
        if not self.finish_reason:
            self.error = error  # Whoever sees that the request has ended must also see why.
            self.finish_reason = "cancelled"


class _Reading(Request):
    """A request for the outputs at some `positions` of given tokens. It adds no tokens of its own."""

    def __init__(self, ids: list[int], positions: range, salt: bytes = b"") -> None:
        super().__init__(ids, max_positions=positions.stop, stable=positions.start, salt=salt)
        self.outputs: list[Output] = []
        self.answer_start = positions.start
        self.has_output = True
        self.repair()

    @property
    def first_output(self) -> int:
        return self.answer_start + len(self.outputs)

    def accept(self, output: Output) -> None:
        self.outputs.append(output)
        self.repair()

    def repair(self) -> None:
        if self.first_output >= self.max_positions:
            self.finish_reason = self.finish_reason or "length"


class Scoring(_Reading):
    """A request for the log-probability of each token of `ids` from `start` on."""

    def __init__(self, ids: list[int], start: int, top: int = 0, salt: bytes = b"") -> None:
        super().__init__(ids, range(start - 1, len(ids) - 1), salt)
        self.logprobs = top

    def settings(self, position: int) -> bytes:
        return self.sampling.words(0, self.history[position + 1])

    @property
    def logprob_values(self) -> list[float]:
        return [output.logprob.logprob for output in self.outputs if output.logprob]


class AllLogits(_Reading):
    """A request for the logits at every position."""

    reads_logits = True
    shows_nan = True

    def __init__(self, ids: list[int], vocabulary: int) -> None:
        super().__init__(ids, range(len(ids)))
        self.logits = np.empty((len(ids), vocabulary), np.float32)

    def on_logits(self, position: int, logits: Array) -> None:
        self.logits[position : position + len(logits)] = logits
