"""How large the cache and a step may grow."""

import bisect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from gpuffn.kernels.operands import groups
from gpuffn.kernels.positions import BLOCK
from gpuffn.nn.cache import Group

DEFAULT_CACHE_BUDGET = 1 << 30
_TYPICAL_LENGTH = 1024


class Limits(NamedTuple):
    """The most that the scheduler may use."""

    sequences: int
    blocks: Mapping[Group, int]
    step_tokens: int
    step_outputs: int
    """One step has at most this many rows of logits."""
    has_stages: bool = False
    """Tokens before a request's `answer_start` are computed otherwise than those from there on."""


@dataclass(frozen=True)
class CacheSizing:
    """Converts between sequences, blocks and bytes for one model's cache."""

    block_bytes: Mapping[Group, int]
    step_tokens: int

    def blocks(self, sequences: int, length: int, tokens: int | None = None) -> dict[Group, int]:
        """Count each group's blocks for `sequences` of `length` tokens each, or of `tokens` in all."""
        full = sequences * groups(length, BLOCK) if tokens is None else groups(tokens, BLOCK)
        # Each sequence has its own window or state, and one from the end of its prompt. So has one that has ended.
        kept = 2 * sequences + 2

        def most(group: Group) -> int:
            if group.window:
                # A window or a step that starts within a block reaches into one block more.
                window_blocks = groups(group.window, BLOCK) + 1
                step_blocks = groups(self.step_tokens, BLOCK) + 1
                return min(full, kept * window_blocks + step_blocks)
            return kept if group.kind == "recurrent" else full

        return {group: most(group) for group in self.block_bytes}

    def nbytes(self, blocks: Mapping[Group, int]) -> int:
        return sum(self.block_bytes[group] * count for group, count in blocks.items())

    def one_sequence(self, length: int) -> int:
        """Return the bytes that one sequence of `length` tokens needs."""
        return self.nbytes(self.blocks(1, length))

    def longest(self, budget: int, context: int) -> int:
        """Return the most tokens, up to `context`, that one sequence can have in `budget` bytes."""
        return bisect.bisect_right(range(1, context + 1), budget, key=self.one_sequence)

    def within(self, budget: int, sequences: int, length: int) -> dict[Group, int]:
        """Come as near to `blocks(sequences, length)` as `budget` bytes allow. The budget must hold one sequence.

        First find how many sequences of a typical length fit, and then how many tokens those can have in all.
        """

        def bytes_for_sequences(count: int) -> int:
            tokens = max(length, count * min(length, _TYPICAL_LENGTH))
            return self.nbytes(self.blocks(count, length, tokens))

        count = max(1, bisect.bisect_right(range(1, sequences + 1), budget, key=bytes_for_sequences))

        def bytes_for_blocks(full_blocks: int) -> int:
            return self.nbytes(self.blocks(count, length, full_blocks * BLOCK))

        most_blocks = sequences * groups(length, BLOCK)
        full_blocks = bisect.bisect_right(range(1, most_blocks + 1), budget, key=bytes_for_blocks)
        return self.blocks(count, length, full_blocks * BLOCK)
