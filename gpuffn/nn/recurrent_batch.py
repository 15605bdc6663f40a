"""The shapes in which users give and get sequences: padded, batch first, packed, or with no batch axis."""

import math

import numpy as np
from numpy.typing import ArrayLike

from gpuffn import checks
from gpuffn.checks import Array
from gpuffn.errors import ArgumentError
from gpuffn.kernels.operands import Operand
from gpuffn.kernels.rnn.order import PackedOrder
from gpuffn.ops.common import operand, recorder
from gpuffn.ops.dropout import dropout
from gpuffn.ops.indexing import gather, permute
from gpuffn.ops.ragged import RaggedOrder
from gpuffn.ops.searching import computed_now
from gpuffn.runtime.elementwise import record_elementwise
from gpuffn.runtime.tensor import Tensor, convert, tensors_device


def _counts(name: str, values: ArrayLike) -> Array:
    counts = convert(name, values, "i32").astype(np.int64)
    if counts.ndim != 1:
        raise ArgumentError(f"{name} must be a list of integers, got shape {counts.shape}")
    return counts


class RecurrentBatch:
    def __init__(
        self, x: Tensor, batch_first: bool, directions: int, lengths: Operand | None, batch_sizes: Operand | None
    ) -> None:
        if x.ndim not in ((2, 3) if batch_sizes is None else (2,)) or (lengths is not None and batch_sizes is not None):
            raise ArgumentError(
                f"x must be [T, B, F] or [T, F], perhaps with lengths, or else [rows, F] with batch_sizes, got {x.shape}"
            )
        self.leading_shape = x.shape[:-1]
        self._indices: tuple[Tensor, Tensor] | None = None
        """From the rows of x to packed rows and back, unless those are the same."""
        if batch_sizes is not None:
            self.layout = _packed_order(x, batch_sizes, directions)
            self.state_shape: tuple[int, ...] = (self.layout.batch,)
            return

        batch_first &= x.ndim == 3
        steps = checks.integer("the number of time steps in x", x.shape[1 if batch_first else 0])
        count = math.prod(self.leading_shape) // steps
        self.state_shape = (count,) if x.ndim == 3 else ()
        by_time = np.arange(steps * count).reshape(steps, count)
        rows = by_time.reshape(count, steps).T if batch_first else by_time
        if tensors_device(lengths):
            checks.same_shape("lengths", (found := operand("lengths", lengths)).shape, (count,))
            self.layout = ragged = RaggedOrder(found, steps, directions)
            back = ragged.without_padding(by_time)
            self._indices = ragged.without_padding(rows).reshape(-1), (back.T if batch_first else back).reshape(-1)
            return

        given = np.full(count, steps) if lengths is None else _counts("lengths", lengths)
        if len(given) != count or ((given < 1) | (given > steps)).any():
            raise ArgumentError(f"lengths must be {count} integers from 1 to {steps}, got {given}")
        self.layout = layout = PackedOrder(x.device, given, directions)
        if batch_first or (given < steps).any():
            taken = rows[layout.times, layout.order[layout.ranks]]
            self._indices = layout.indices(taken), layout.inverse(taken, rows.size)

    def pack(self, padded: Tensor) -> Tensor:
        """Whatever the padding holds is left behind."""
        rows = padded.reshape(math.prod(self.leading_shape), padded.shape[-1])
        packed = rows if self._indices is None else permute(rows, *self._indices)
        if isinstance(self.layout, RaggedOrder):
            by_time = packed.reshape(len(self.layout.steps) - 1, self.layout.batch, packed.shape[-1])
            return (by_time + self.layout.errors[:, None]).reshape(packed.shape)
        return packed

    def unpack(self, packed: Tensor) -> Tensor:
        rows = packed if self._indices is None else permute(packed, *self._indices[::-1])
        return rows.reshape(*self.leading_shape, packed.shape[-1])

    def dropout(self, packed: Tensor, rate: float, key: Operand, layer: int, advances: bool) -> Tensor:
        """The same mask, whether the lengths are on the host or in a tensor."""
        if not isinstance(self.layout, RaggedOrder):
            return dropout(packed, rate, key, layer, advances)
        ones = record_elementwise(recorder(), "fill", "a", [1.0], recorder().empty(packed.shape))
        return packed * gather(dropout(ones, rate, key, layer, advances), self.layout.dense_rows())


def _packed_order(x: Tensor, batch_sizes: Operand, directions: int) -> PackedOrder:
    if tensors_device(batch_sizes):  # The first of them is a size of the state.
        found = operand("batch_sizes", batch_sizes)
        batch_sizes = computed_now("a recurrent layer with batch_sizes", found, found.numpy)
    sizes = _counts("batch_sizes", batch_sizes)
    if not sizes.size or sizes[-1] < 1 or (np.diff(sizes) > 0).any() or sizes.sum() != x.shape[0]:
        raise ArgumentError(
            f"batch_sizes must be at least 1, never rise, and sum to the {x.shape[0]} rows of x, got {sizes}"
        )
    return PackedOrder(x.device, len(sizes) - np.cumsum(np.bincount(sizes))[:-1], directions)
