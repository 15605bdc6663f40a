"""What changes single logits before a draw: the penalties, `logit_bias`, and tokens that a checkpoint bans."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from gpuffn.checks import Array
from gpuffn.kernels.logits import EDIT_FIELDS

_Edit = tuple[int, int, float, float]
"""The fields are the row of logits, which the sampler fills in, the token, its penalty and its shift."""


@dataclass(frozen=True)
class Penalties:
    prompt: Sequence[int] = ()
    repetition: float = 1.0
    """This penalty applies to every token so far. The next two count only the new tokens."""
    presence: float = 0.0
    frequency: float = 0.0
    bias: Mapping[int, float] = field(default_factory=dict)
    bans: Mapping[int, float] = field(default_factory=dict)
    """Each of these tokens cannot come of that many of a sequence's first draws."""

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
        self._indices: dict[int, int] = {}
        self._edits = np.zeros(64, EDIT_FIELDS)
        self.length = 0
        """This many new tokens have been counted."""
        for token in [*penalties.bias, *penalties.bans]:
            self._index(token)
        if penalties.repetition != 1:
            for token in set(penalties.prompt):
                index = self._index(token)
                self._edits["penalty"][index] = penalties.repetition

    def _unseen(self, token: int) -> _Edit:
        return 0, token, 1.0, self._penalties.bias.get(token, 0.0)

    def _seen(self, token: int, count: int) -> _Edit:
        penalties = self._penalties
        shift = penalties.bias.get(token, 0.0) - penalties.presence - penalties.frequency * count
        return 0, token, penalties.repetition, shift

    def _index(self, token: int) -> int:
        """Return the index of the token's edit. A new token gets one, for which the array may be replaced."""
        if token not in self._indices:
            if len(self._indices) == len(self._edits):
                self._edits = np.resize(self._edits, 2 * len(self._edits))
            self._edits[len(self._indices)] = self._unseen(token)
            self._indices[token] = len(self._indices)
        return self._indices[token]

    def count(self, tokens: Sequence[int]) -> None:
        penalties = self._penalties
        self.length += len(tokens)
        if penalties.repetition == 1 and not penalties.presence and not penalties.frequency:
            return
        for token in tokens:
            self._counts[token] += 1
            index = self._index(token)
            self._edits[index] = self._seen(token, self._counts[token])

    def edits(self, drafts: Sequence[int], with_bans: bool) -> Array:
        """Return the edits for the draw that follows the counted tokens and then `drafts`."""
        drafted = {}
        for token, count in Counter(drafts).items():
            drafted[self._index(token)] = self._seen(token, self._counts[token] + count)
        # NumPy copies plain bytes much faster than fields.
        edits = self._edits[: len(self._indices)].view(np.uint8).copy().view(EDIT_FIELDS)
        for index, edit in drafted.items():
            edits[index] = edit
        if with_bans:
            for token in self._penalties.banned(self.length + len(drafts)):
                edits["shift"][self._indices[token]] = -np.inf
        return edits
