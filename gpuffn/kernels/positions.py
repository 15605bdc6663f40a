"""Where each token of one step of a model belongs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from gpuffn.runtime.tensor import Tensor

BLOCK = 16
"""The positions in a block of the cache, as in shaders/lib/positions.wgsl."""


IN_IMAGE = 2
"""The last word of a token's place has this bit if its embedding comes from an image."""


class Place(NamedTuple):
    """Where a token is in a sequence that has images."""

    position: int
    in_image: bool = False
    ahead: int = 0
    """This many later tokens are in its image, and a layer that sees images whole attends to them."""
    lag: int = 0
    """RoPE turns it as if it were this many positions earlier."""
    row: int = 0
    """RoPE adds this to the position in one of its sections, and the column in another."""
    column: int = 0

    def words(self, table_start: int, long_rope: bool) -> tuple[int, int, int, int]:
        """Pack it as `token_info` in shaders/lib/positions.wgsl reads it."""
        turning = long_rope | self.ahead << 1 | self.lag << 11
        grid = 1 | IN_IMAGE * self.in_image | self.row << 2 | self.column << 17
        return self.position, table_start, turning, grid


class BlockTables(NamedTuple):
    blocks: Tensor
    """u32 [sequences, blocks]: which block of the cache holds each stretch of a sequence."""
    parts: tuple[int, ...]
    """The parts of the cache that those blocks are in. There are several only past the binding limit."""


@dataclass(frozen=True)
class Positions:
    """A ragged batch. Rows of zeros pad both tensors, so that one recording serves many steps."""

    tokens: Tensor
    """u32 [tokens, 4]: position, the start of its block table, whether LongRoPE's long factors apply, and 1.

    With images, the last two words also hold the rest of a `Place`.
    """
    sequences: Tensor
    """u32 [sequences, 4]: first token, number of tokens, index of its recurrent state, and first position."""
    length: int
    """No position reaches this."""
    is_decode: bool
    """No sequence has more than one token."""
    block_tables: Mapping[int | None, BlockTables]
    """For the layers of each window. None is full attention."""
    has_images: bool = False
    """Some of the tokens belong to images."""
    looks_ahead: bool = False
    """In this layer, an image's tokens also attend to the later ones of that image."""
