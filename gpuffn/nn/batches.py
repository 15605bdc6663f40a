"""The shapes in which users give and get sequences: padded, batch first, packed, or with no batch axis."""

import functools
import math

import numpy as np
from numpy.typing import ArrayLike

from gpuffn import checks
from gpuffn.checks import Array
from gpuffn.errors import ArgumentError
from gpuffn.kernels.rnn.order import PackedOrder
from gpuffn.ops.indexing import permute
from gpuffn.runtime.tensor import Tensor, convert


def _counts(name: str, values: ArrayLike) -> Array:
    counts = convert(name, values, "i32").astype(np.int64)
    if counts.ndim != 1:
        raise ArgumentError(f"{name} must be a list of integers, got shape {counts.shape}")
    return counts


class Batch:
    def __init__(
        self, x: Tensor, batch_first: bool, directions: int, lengths: ArrayLike | None, batch_sizes: ArrayLike | None
    ) -> None:
        if x.ndim not in ((2, 3) if batch_sizes is None else (2,)) or (lengths is not None and batch_sizes is not None):
            raise ArgumentError(
                f"x must be [T, B, F] or [T, F], perhaps with lengths, or else [rows, F] with batch_sizes, got {x.shape}"
            )
        self.leading_shape = x.shape[:-1]
        self._rows: Array | None = None
        if batch_sizes is not None:
            sizes = _counts("batch_sizes", batch_sizes)
            if not sizes.size or sizes[-1] < 1 or (np.diff(sizes) > 0).any() or sizes.sum() != x.shape[0]:
                raise ArgumentError(
                    f"batch_sizes must be at least 1, never rise, and sum to the {x.shape[0]} rows of x, got {sizes}"
                )
            self.layout = PackedOrder(x.device, len(sizes) - np.cumsum(np.bincount(sizes))[:-1], directions)
            self.state_shape: tuple[int, ...] = (int(sizes[0]),)
            return

        batch_first &= x.ndim == 3
        steps, count = (x.shape[1], x.shape[0]) if batch_first else (x.shape[0], math.prod(x.shape[1:-1]))
        checks.integer("the number of time steps in x", steps)
        given = np.full(count, steps) if lengths is None else _counts("lengths", lengths)
        if len(given) != count or ((given < 1) | (given > steps)).any():
            raise ArgumentError(f"lengths must be {count} integers from 1 to {steps}, got {given}")
        self.layout = layout = PackedOrder(x.device, given, directions)
        self.state_shape = (count,) if x.ndim == 3 else ()
        if batch_first or (given < steps).any():
            sequences = layout.order[layout.ranks]
            self._rows = sequences * steps + layout.times if batch_first else layout.times * count + sequences

    @functools.cached_property
    def _indices(self) -> tuple[Tensor, Tensor]:
        assert self._rows is not None
        return self.layout.indices(self._rows), self.layout.inverse(self._rows, math.prod(self.leading_shape))

    def pack(self, padded: Tensor) -> Tensor:
        """Whatever the padding holds is left behind."""
        rows = padded.reshape(math.prod(self.leading_shape), padded.shape[-1])
        return rows if self._rows is None else permute(rows, *self._indices)

    def unpack(self, packed: Tensor) -> Tensor:
        rows = packed if self._rows is None else permute(packed, *self._indices[::-1])
        return rows.reshape(*self.leading_shape, packed.shape[-1])
