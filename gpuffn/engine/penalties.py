"""What changes single logits before a draw: the penalties, `logit_bias`, and tokens that a checkpoint bans."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from gpuffn.checks import Array
from gpuffn.kernels.logits import EDIT_FIELDS


@dataclass(frozen=True)
class Penalties:
    prompt: Sequence[int] = ()
    repetition: float = 1.0
    """For every token so far. The next two count only the new ones."""
    presence: float = 0.0
    frequency: float = 0.0
    bias: Mapping[int, float] = field(default_factory=dict)
    bans: Mapping[int, float] = field(default_factory=dict)
    """For some tokens, the number of a sequence's first draws that cannot give them."""

    @property
    def are_off(self) -> bool:
        return self.repetition == 1 and not (self.presence or self.frequency or self.bias or self.bans)

    def banned(self, draw: int) -> list[int]:
        return [token for token, draws in self.bans.items() if draw < draws]


class Tally:
    """One sequence's edits, kept up to date token by token, so that a draw costs no more for all that came before it."""

    def __init__(self, penalties: Penalties) -> None:
        self._penalties = penalties
        self._counts = Counter[int]()
        self._rows: dict[int, int] = {}
        self._edits = np.zeros(64, EDIT_FIELDS)
        self.length = 0
        """How many new tokens it has counted."""
        for token in [*penalties.bias, *penalties.bans]:
            self._row(token)
        for token in set(penalties.prompt) if penalties.repetition != 1 else ():
            row = self._row(token)
            self._edits["penalty"][row] = penalties.repetition

    def _unseen(self, token: int) -> tuple[int, int, float, float]:
        return 0, token, 1.0, self._penalties.bias.get(token, 0.0)

    def _seen(self, token: int, count: int) -> tuple[int, int, float, float]:
        penalties = self._penalties
        shift = penalties.bias.get(token, 0.0) - penalties.presence - penalties.frequency * count
        return 0, token, penalties.repetition, shift

    def _row(self, token: int) -> int:
        if token not in self._rows:
            if len(self._rows) == len(self._edits):
                self._edits = np.resize(self._edits, 2 * len(self._edits))
            self._edits[len(self._rows)] = self._unseen(token)
            self._rows[token] = len(self._rows)
        return self._rows[token]

    def count(self, tokens: Sequence[int]) -> None:
        penalties = self._penalties
        self.length += len(tokens)
        for token in tokens if penalties.repetition != 1 or penalties.presence or penalties.frequency else ():
            self._counts[token] += 1
            row = self._row(token)
            self._edits[row] = self._seen(token, self._counts[token])

    def edits(self, drafts: Sequence[int], with_bans: bool) -> Array:
        """For the draw that follows the counted tokens and then `drafts`."""
        drafted = {self._row(token): self._seen(token, self._counts[token] + n) for token, n in Counter(drafts).items()}
        # NumPy copies plain bytes much faster than fields.
        edits = self._edits[: len(self._rows)].view(np.uint8).copy().view(EDIT_FIELDS)
        for row, edit in drafted.items():
            edits[row] = edit
        for token in self._penalties.banned(self.length + len(drafts)) if with_bans else ():
            edits["shift"][self._rows[token]] = -np.inf
        return edits
