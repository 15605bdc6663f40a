"""What changes single logits before a draw: the penalties, `logit_bias`, and tokens that a checkpoint bans."""

import functools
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

    @functools.cached_property
    def _prompt_tokens(self) -> Array:
        return np.unique(np.array(self.prompt if self.repetition != 1 else (), np.int64))

    def banned(self, draw: int) -> list[int]:
        return [token for token, draws in self.bans.items() if draw < draws]

    def edits(self, new: Sequence[int], with_bans: bool = True) -> Array:
        """For the draw that follows the `new` tokens."""
        counted, counts = np.unique(np.array(new, np.int64), return_counts=True)
        biased, banned = np.array(list(self.bias), np.int64), np.array(self.banned(len(new)) * with_bans, np.int64)
        tokens = np.unique(np.concatenate([self._prompt_tokens, counted, biased, banned]))
        edits = np.zeros(len(tokens), EDIT_FIELDS)
        edits["token"], edits["penalty"] = tokens, 1
        edits["penalty"][tokens.searchsorted(np.concatenate([self._prompt_tokens, counted]))] = self.repetition
        edits["shift"][tokens.searchsorted(counted)] = -self.presence - self.frequency * counts
        edits["shift"][tokens.searchsorted(biased)] += list(self.bias.values())
        edits["shift"][tokens.searchsorted(banned)] = -np.inf
        return edits
