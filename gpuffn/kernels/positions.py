"""Where each token of one step of a model belongs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from gpuffn.runtime.tensor import Tensor

BLOCK = 16
"""The positions in a block of the cache, as in shaders/lib/positions.wgsl."""


class BlockTables(NamedTuple):
    blocks: Tensor
    """u32 [sequences, blocks]: which block of the cache holds each stretch of a sequence."""
    parts: tuple[int, ...]
    """The parts of the cache that those blocks are in. There are several only past the binding limit."""


@dataclass(frozen=True)
class Positions:
    """A ragged batch. Rows of zeros pad both tensors, so that one recording serves many steps."""

    tokens: Tensor
    """u32 [tokens, 4]: position, the start of its block table, whether LongRoPE's long factors apply, and 1."""
    sequences: Tensor
    """u32 [sequences, 4]: first token, number of tokens, index of its recurrent state, and first position."""
    length: int
    """No position reaches this."""
    is_decode: bool
    """No sequence has more than one token."""
    block_tables: Mapping[int | None, BlockTables]
    """For the layers of each window. None is full attention."""
