"""The position and the sequence of each token in one step of a model."""

from dataclasses import dataclass

from gpuffn.runtime.tensor import Tensor


@dataclass(frozen=True)
class Positions:
    table: Tensor
    """u32 [tokens, 4]: position, slot, whether LongRoPE's long factors apply, and 0. See shaders/lib/positions.wgsl."""
    sequences: int
    """Each has the same number of tokens: one sequence of many in prefill, and many of one in decode."""
    bounds: range
    slots: range
    """With `bounds`, limits on what the table may hold whenever the recording runs."""

    @property
    def tokens(self) -> int:
        return self.table.shape[0]

    @property
    def sequence_tokens(self) -> int:
        return self.tokens // self.sequences
