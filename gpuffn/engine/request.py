"""What the engine runs: a sequence of tokens, and what is wanted of their logits."""

from collections.abc import Container, Sequence
from typing import NamedTuple

import numpy as np

from gpuffn.checks import Array
from gpuffn.kernels.sampling import Sampling


class TokenLogprob(NamedTuple):
    token: int
    logprob: float
    top: list[tuple[int, float]]
    """The likeliest tokens and their log-probabilities, the likeliest first."""


class Output(NamedTuple):
    """What comes of one position's logits."""

    token: int
    logprob: TokenLogprob | None = None


class Request:
    sampling = Sampling()
    logprobs: int | None = None
    """How many of the likeliest tokens each output lists, if it has log-probabilities at all."""
    is_plain = True
    """It has no edits and no mask."""
    reads_logits = False
    """They visit the host, for `on_logits`."""
    shows_nan = False
    is_tentative = False
    """Its last tokens are guesses, which a later request will overwrite."""
    message_ends: Container[int] | None = None
    """The tokens that end a message. With these it reuses only whole messages, or a whole earlier prompt.

    That is for requests of strangers who have one salt: the work that is saved must not tell how far a guess was right.
    """

    def __init__(self, history: list[int], max_positions: int, stable: int = 0, salt: bytes = b"") -> None:
        self.history, self.max_positions = history, max_positions
        """Its tokens so far, and how many will go through the model at most."""
        self.prompt_length = len(history)
        self.answer_start = len(history) - 1
        """The first position whose output it wants at all. The tokens before it only fill the cache."""
        self.stable = stable
        """How much of the history a later request is likely to repeat."""
        self.salt = salt
        """It shares the cache only with requests that have the same."""
        self.drafts: list[int] = []
        """Guesses at the next tokens, for the next step to try."""
        self.is_retry = self.has_output = False
        self.finish_reason: str | None = None
        self.error: Exception | None = None

    @property
    def is_paused(self) -> bool:
        return False

    @property
    def first_output(self) -> int:
        """The first position whose output it still needs."""
        return len(self.history) - 1

    def whole_messages(self, length: int) -> int:
        """How many of its first `length` tokens come before the end of the last whole message among them."""
        if self.message_ends is not None:
            while length and self.history[length - 1] not in self.message_ends:
                length -= 1
        return length

    def begin(self, cached: int) -> None:
        """It starts to run, with that many tokens found in the cache."""

    def settings(self, position: int) -> bytes:
        return self.sampling.words(0)

    def edits(self, drafts: Sequence[int]) -> Array | None:
        """For the logits that follow its history and then `drafts`."""
        return None

    def mask(self) -> bytes | None:
        """A bit for each token that may come next."""
        return None

    def on_logits(self, position: int, logits: Array) -> Array | None:
        """It may return others in their place. The rows start at `position`."""
        return None

    def accept(self, output: Output) -> None:
        raise NotImplementedError

    def count_drafts(self, drafted: int, accepted: int) -> None:
        pass

    def repair(self) -> None:
        """Ctrl-C may have cut `accept` short."""

    def cancel(self, error: Exception | None = None) -> None:
        if not self.finish_reason:
            self.error, self.finish_reason = error, "cancelled"


class _Reading(Request):
    """Takes the outputs of given tokens, and draws none."""

    def __init__(self, ids: list[int], positions: range, salt: bytes = b"") -> None:
        super().__init__(ids, positions.stop, positions.start, salt)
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
    """The log-probability of each token of `ids` from `start` on."""

    def __init__(self, ids: list[int], start: int, top: int = 0, salt: bytes = b"") -> None:
        super().__init__(ids, range(start - 1, len(ids) - 1), salt)
        self.logprobs = top

    def settings(self, position: int) -> bytes:
        return self.sampling.words(0, self.history[position + 1])

    @property
    def logprob_values(self) -> list[float]:
        return [output.logprob.logprob for output in self.outputs if output.logprob]


class AllLogits(_Reading):
    reads_logits = shows_nan = True

    def __init__(self, ids: list[int], vocabulary: int) -> None:
        super().__init__(ids, range(len(ids)))
        self.logits = np.empty((len(ids), vocabulary), np.float32)

    def on_logits(self, position: int, logits: Array) -> None:
        self.logits[position : position + len(logits)] = logits
