"""Bringing a tensor's axes into the order that a kernel wants, and its results back."""

import math
from collections.abc import Callable, Sequence

from gpuffn.ops.common import recorder
from gpuffn.runtime.tensor import Tensor


def _permuted(x: Tensor, order: Sequence[int]) -> Tensor:
    view = x.restrided(tuple(x.shape[axis] for axis in order), tuple(x.strides[axis] for axis in order))
    return recorder().contiguous(view)


def _restored(results: Sequence[Tensor], order: Sequence[int]) -> list[Tensor]:
    return [_permuted(result, [order.index(axis) for axis in range(len(order))]) for result in results]


def along(axes: Sequence[int], x: Tensor, work: Callable[[Tensor], Sequence[Tensor]]) -> list[Tensor]:
    """Call `work` with a contiguous matrix whose rows run along `axes`. Its results get x's shape, and no gradient."""
    others = [axis for axis in range(x.ndim) if axis not in axes]
    order = [*others, *axes]
    moved = _permuted(x, order)
    rows = math.prod(moved.shape[: len(others)])
    length = math.prod(moved.shape[len(others) :])
    return _restored([result.span(0, *moved.shape) for result in work(moved.span(0, rows, length))], order)


def in_memory_order(
    x: Tensor, axes: Sequence[int], work: Callable[[Tensor, list[int]], Sequence[Tensor]]
) -> list[Tensor]:
    """Call `work` with a contiguous tensor and the places of `axes` in it. A transposed tensor needs no copy for that.

    The results have as many axes as x, and get its order of them.
    """
    if x.is_contiguous:
        return list(work(x, list(axes)))
    order = sorted(range(x.ndim), key=lambda axis: -abs(x.strides[axis]))
    return _restored(work(_permuted(x, order), [order.index(axis) for axis in axes]), order)
