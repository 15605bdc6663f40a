"""Sums, means, extremes and the largest few."""

import builtins
import math
from typing import Any, NamedTuple

import numpy as np

from gpuffn import checks
from gpuffn.errors import ArgumentError
from gpuffn.kernels.operands import MAX_CLASSES, Operand
from gpuffn.kernels.reduce import record_reduce
from gpuffn.kernels.sort import record_top_k
from gpuffn.ops.common import broadcast, checked_axes, checked_axis, operand, recorder, tensor_op
from gpuffn.ops.elementwise import compute, result_dtype
from gpuffn.ops.indexing import scattered
from gpuffn.runtime.operators import Axes
from gpuffn.runtime.tape import track
from gpuffn.runtime.tensor import Tensor


def _axes(x: Tensor, axis: Axes) -> list[int]:
    return list(range(x.ndim)) if axis is None else sorted(checked_axes(axis, x.ndim))


def _reduced(kind: str, x: Tensor, axes: list[int]) -> Tensor:
    """With the axes kept as 1. Neighbouring axes are reduced together."""
    if kind != "sum" and not all(x.shape[axis] for axis in axes):
        raise ArgumentError(f"{kind} needs values along its axes, got shape {x.shape}")
    last = axes[-1] + 1 if axes else 0
    first = next((axis for axis in axes if list(range(axis, last)) == axes[axes.index(axis) :]), 0)
    sizes = map(math.prod, (x.shape[:first], x.shape[first:last], x.shape[last:]))
    result = record_reduce(recorder(), kind, recorder().contiguous(x).span(0, *sizes))
    result = result.span(0, *x.shape[:first], *[1] * (last - first), *x.shape[last:])
    return _reduced(kind, result, earlier) if (earlier := [axis for axis in axes if axis < first]) else result


def _finished(kept: Tensor, axes: list[int], keepdims: bool, dtype: str) -> Tensor:
    kept = kept if kept.dtype == dtype else kept.astype(dtype)
    return kept if keepdims else kept.reshape([size for axis, size in enumerate(kept.shape) if axis not in axes])


def _sum(x: Tensor, axes: list[int]) -> Tensor:
    total = _reduced("sum", x, axes)
    track([x], [total], lambda grads, _: [broadcast(grads[0], x.shape)])
    return total


@tensor_op
def sum(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The sum over an axis, several, or all. Floats are summed in f32, and integers wrap at 32 bits."""
    x = operand("x", x)
    return _finished(_sum(x, axes := _axes(x, axis)), axes, keepdims, result_dtype([x]))


@tensor_op
def mean(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The mean over an axis, several, or all. That of no values is NaN."""
    x = operand("x", x)
    x, axes = x if x.is_float else x.astype("f32"), _axes(x, axis)
    count = math.prod(x.shape[each] for each in axes)
    return _finished(_sum(x, axes) * (1 / count if count else math.nan), axes, keepdims, x.dtype)


def _extreme(kind: str, x: Tensor, axis: Axes, keepdims: bool) -> Tensor:
    extreme = _reduced(kind, x, axes := _axes(x, axis))

    def rule(grads: list[Any], _: list[bool]) -> list[Tensor]:
        """Equal values share it, as in PyTorch's `amax`."""
        chosen = x == extreme
        return [chosen * (grads[0] / chosen.sum(axes, keepdims=True))]

    track([x], [extreme], rule, [x, extreme])
    return _finished(extreme, axes, keepdims, x.dtype)


@tensor_op
def max(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The largest value over an axis, several, or all. It is NaN if any value is."""
    return _extreme("max", operand("x", x), axis, keepdims)


@tensor_op
def min(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The smallest value over an axis, several, or all. It is NaN if any value is."""
    return _extreme("min", operand("x", x), axis, keepdims)


def _sort_keys(x: Tensor) -> Tensor:
    """u32 in the order of the values."""
    expression = "sort_key(a)" if x.is_float else "u32(a) ^ 0x80000000u" if x.dtype == "i32" else "a"
    return compute("sort_key", expression, [x], "u32", None)


@tensor_op
def argmax(x: Operand, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """i32: the first index of the largest value along an axis, or with no axis in the flattened tensor."""
    keys = _sort_keys(x := operand("x", x))
    if axis is None:
        return argmax(keys.reshape(-1), 0).reshape([1] * x.ndim * keepdims)
    axis = checked_axis(axis, x.ndim)
    places = operand("places", np.arange(x.shape[axis]).reshape(-1, *[1] * (x.ndim - 1 - axis)))
    candidates = compute(
        "argmax", "select(0x7fffffff, c, a == b)", [keys, _reduced("max", keys, [axis]), places], "i32", None
    )
    return min(candidates, axis, keepdims)


class TopK(NamedTuple):
    values: Tensor
    indices: Tensor


@tensor_op
def topk(x: Operand, k: int) -> TopK:
    """The k largest values along the last axis, the largest first, and their indices as i32. NaN counts as largest."""
    x = operand("x", x)
    length, limit = x.shape[checked_axis(-1, x.ndim)], builtins.min(MAX_CLASSES, x.device.span_bytes // 4)
    if length > limit:
        raise ArgumentError(f"x must have a last axis of at most {limit} values, got shape {x.shape}")
    shape, rows = (*x.shape[:-1], checks.integer("k", k, 0, length)), math.prod(x.shape[:-1])
    if not k:
        return TopK(recorder().empty(shape, x.dtype), recorder().empty(shape, "i32"))
    keys, indices = (each.span(0, *shape) for each in record_top_k(recorder(), _sort_keys(x).span(0, rows, length), k))
    expression = "from_sort_key(a)" if x.is_float else "a ^ 0x80000000u" if x.dtype == "i32" else "a"
    values = compute("topk", expression, [keys], x.dtype, None)

    def rule(grads: list[Any], _: list[bool]) -> list[Tensor]:
        places = indices + length * np.arange(rows).reshape(*shape[:-1], 1)
        return [scattered(grads[0], places.astype("u32"), x.shape)]

    track([x], [values], rule, [indices])
    return TopK(values, indices)
