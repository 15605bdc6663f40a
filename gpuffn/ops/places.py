"""Where the tokens of one step of a model belong."""

from dataclasses import dataclass

from gpuffn.runtime.tensor import Tensor


@dataclass(frozen=True)
class Places:
    table: Tensor
    """u32 [tokens, 4]: position, slot, whether LongRoPE's long factors apply, and 0. See shaders/lib/places.wgsl."""
    sequences: int
    """Each has the same number of tokens: one sequence of many in prefill, and many of one in decode."""
    positions: range
    slots: range
    """With `positions`, bounds on what the table may hold whenever the recording runs."""

    @property
    def tokens(self) -> int:
        return self.table.shape[0]

    @property
    def sequence_tokens(self) -> int:
        return self.tokens // self.sequences
