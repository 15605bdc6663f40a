"""Which LoRA each token of a step has. Consecutive tokens of one LoRA form a tile, which reads its factors once."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from gpuffn.kernels.operands import chunks, groups
from gpuffn.kernels.problem import VECTOR_BATCH
from gpuffn.kernels.stages import Stage
from gpuffn.runtime.tensor import Tensor

TILE_TOKENS = 8
_TILE_WORDS = 3


class Tiling(NamedTuple):
    """Room for the tiles of `tokens` tokens, whatever their LoRAs are."""

    tokens: int
    tile_tokens: int
    """The most tokens in one tile."""
    tile_count: int

    @classmethod
    def of(cls, tokens: int, sequences: int, stage: Stage) -> "Tiling":
        """A prompt's tiles have one size, so that one shader gives its tokens the same bits in any step."""
        is_decode = tokens <= max(sequences, VECTOR_BATCH)
        if not tokens or (is_decode and stage is not Stage.PROMPT):
            return cls(tokens, 1, tokens)
        # Each sequence may end within a tile, and the padding starts another.
        return cls(tokens, TILE_TOKENS, groups(tokens, TILE_TOKENS) + sequences)

    @property
    def word_count(self) -> int:
        return _TILE_WORDS * self.tile_count

    def words(self, slots: Sequence[int]) -> list[int]:
        """Return each tile's first token, length and slot. `slots` has the slot of each token but the padding."""
        padded = [*slots, *[0] * (self.tokens - len(slots))]
        words: list[int] = []
        start = 0
        for slot, same in itertools.groupby(padded):
            length = len(list(same))
            for offset, count in chunks(length, self.tile_tokens):
                words += start + offset, count, slot
            start += length
        return words + [0] * (self.word_count - len(words))


class Tiles(NamedTuple):
    tiling: Tiling
    words: Tensor
