"""Scans and sorts work on the rows of a matrix. This brings any axes into that form, and back."""

import math
from collections.abc import Callable, Sequence

from gpuffn.ops.common import recorder
from gpuffn.runtime.tensor import Tensor


def _permuted(x: Tensor, order: Sequence[int]) -> Tensor:
    view = x.restrided(tuple(x.shape[axis] for axis in order), tuple(x.strides[axis] for axis in order))
    return recorder().contiguous(view)


def along(axes: Sequence[int], x: Tensor, work: Callable[[Tensor], Tensor]) -> Tensor:
    """Call `work` with a contiguous matrix whose rows run along `axes`. Its result gets x's shape, and no gradient."""
    others = [axis for axis in range(x.ndim) if axis not in axes]
    order = [*others, *axes]
    moved = _permuted(x, order)
    rows = math.prod(moved.shape[: len(others)])
    length = math.prod(moved.shape[len(others) :])
    result = work(moved.span(0, rows, length)).span(0, *moved.shape)
    return _permuted(result, [order.index(axis) for axis in range(x.ndim)])


def flipped(x: Tensor, axis: int) -> Tensor:
    """A view with one axis reversed, which the tape never sees."""
    strides = tuple(-stride if each == axis else stride for each, stride in enumerate(x.strides))
    return x.restrided(x.shape, strides, (x.shape[axis] - 1) * x.strides[axis])
