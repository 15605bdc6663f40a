"""How large the cache and a step may grow."""

import bisect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from gpuffn.kernels.operands import groups
from gpuffn.kernels.positions import BLOCK
from gpuffn.models.cache import Group

DEFAULT_CACHE_BUDGET = 1 << 30
_TYPICAL_LENGTH = 1024


class Limits(NamedTuple):
    sequences: int
    blocks: Mapping[Group, int]
    step_tokens: int
    step_outputs: int
    """The rows of logits in one step."""
    has_stages: bool = False
    """Tokens before a request's `answer_start` are computed otherwise than those from there on."""


@dataclass(frozen=True)
class CacheSizing:
    block_bytes: Mapping[Group, int]
    step_tokens: int

    def blocks(self, sequences: int, length: int, tokens: int | None = None) -> dict[Group, int]:
        """For `sequences` of `length` tokens each, or of `tokens` in all."""
        full = sequences * groups(length, BLOCK) if tokens is None else groups(tokens, BLOCK)
        # Each sequence has its own window or state, and one from the end of its prompt. So has one that has ended.
        kept = 2 * sequences + 2

        def most(group: Group) -> int:
            if group.window:
                return min(full, kept * (groups(group.window, BLOCK) + 1) + groups(self.step_tokens, BLOCK) + 1)
            return kept if group.kind == "recurrent" else full

        return {group: most(group) for group in self.block_bytes}

    def nbytes(self, blocks: Mapping[Group, int]) -> int:
        return sum(self.block_bytes[group] * count for group, count in blocks.items())

    def one_sequence(self, length: int) -> int:
        return self.nbytes(self.blocks(1, length))

    def longest(self, budget: int, context: int) -> int:
        """The most tokens, up to `context`, that one sequence can have in `budget` bytes."""
        return bisect.bisect_right(range(1, context + 1), budget, key=self.one_sequence)

    def within(self, budget: int, sequences: int, length: int) -> dict[Group, int]:
        """As near to `blocks(sequences, length)` as `budget` allows. It must hold one sequence."""

        def modest(count: int) -> int:
            return self.nbytes(self.blocks(count, length, max(length, count * min(length, _TYPICAL_LENGTH))))

        count = max(1, bisect.bisect_right(range(1, sequences + 1), budget, key=modest))
        totals = range(BLOCK, sequences * groups(length, BLOCK) * BLOCK + 1, BLOCK)
        fitting = bisect.bisect_right(
            totals, budget, key=lambda tokens: self.nbytes(self.blocks(count, length, tokens))
        )
        return self.blocks(count, length, fitting * BLOCK)
