"""Sums, products, moments, extremes and counts, over any axes."""

import builtins
import math
from typing import Any

from numpy.typing import DTypeLike

from gpuffn import checks
from gpuffn.errors import ArgumentError
from gpuffn.kernels.operands import Operand
from gpuffn.kernels.reduce import record_reduce
from gpuffn.kernels.scan import record_scan
from gpuffn.ops import widening
from gpuffn.ops.common import broadcast, checked_axes, operand, recorder, tensor_op
from gpuffn.ops.elementwise import compute, result_dtype
from gpuffn.ops.overflow import checked_for_overflow
from gpuffn.ops.rows import along, flipped
from gpuffn.runtime.operators import Axes
from gpuffn.runtime.strides import within
from gpuffn.runtime.tape import track, untracked
from gpuffn.runtime.tensor import FLOATS, Tensor


def _axes(x: Tensor, axis: Axes) -> list[int]:
    return list(range(x.ndim)) if axis is None else sorted(checked_axes(axis, x.ndim))


def reduced(kind: str, x: Tensor, axes: list[int]) -> Tensor:
    """The kernel alone, in f32, i32 or u32, with the axes kept as 1. Neighbouring axes are reduced together."""
    if kind in ("max", "min") and not builtins.all(x.shape[axis] for axis in axes):
        raise ArgumentError(f"{kind} needs values along its axes, got shape {x.shape}")
    last = axes[-1] + 1 if axes else 0
    first = last
    while first - 1 in axes:
        first -= 1
    x = recorder().contiguous(x)
    sizes = (math.prod(x.shape[:first]), math.prod(x.shape[first:last]), math.prod(x.shape[last:]))
    # The words of a bool are those of an i32.
    values = Tensor(x.memory, sizes, "i32" if x.dtype == "bool" else x.dtype, x.start)
    result = record_reduce(recorder(), kind, values).span(0, *x.shape[:first], *[1] * (last - first), *x.shape[last:])
    earlier = [axis for axis in axes if axis < first]
    return reduced(kind, result, earlier) if earlier else result


def in_dtype(x: Tensor, dtype: DTypeLike | None) -> Tensor:
    """x in the dtype that a sum or a product was asked for, if there is one."""
    if dtype is None:
        return x
    return widening.in_dtype(x, checks.dtype("dtype", dtype, (*FLOATS, "i32", "u32")))


def _finished(kept: Tensor, axes: list[int], keepdims: bool, dtype: str) -> Tensor:
    kept = kept if kept.dtype == dtype else kept.astype(dtype)
    return kept if keepdims else kept.reshape([size for axis, size in enumerate(kept.shape) if axis not in axes])


def _sum(x: Tensor, axes: list[int]) -> Tensor:
    total = checked_for_overflow(lambda values: reduced("sum", values, axes), x)
    track([x], [total], lambda grads, _: [broadcast(grads[0], x.shape)])
    return total


@tensor_op
def sum(x: Operand, axis: Axes = None, keepdims: bool = False, *, dtype: DTypeLike | None = None) -> Tensor:
    """The sum over an axis, several, or all. Floats are summed in f32. An integer sum that overflows cannot be read."""
    x = in_dtype(operand("x", x), dtype)
    axes = _axes(x, axis)
    return _finished(_sum(x, axes), axes, keepdims, result_dtype([x]))


def _products_of_the_others(rows: Tensor) -> Tensor:
    """The product of those before each value and of those after it, which needs no division by a zero."""
    before = record_scan(recorder(), "prod", rows, is_exclusive=True)
    after = record_scan(recorder(), "prod", recorder().contiguous(flipped(rows, 1)), is_exclusive=True)
    return before * flipped(after, 1)


@tensor_op
def prod(x: Operand, axis: Axes = None, keepdims: bool = False, *, dtype: DTypeLike | None = None) -> Tensor:
    """The product over an axis, several, or all. An integer product that overflows cannot be read."""
    factors = in_dtype(operand("x", x), dtype)
    axes = _axes(factors, axis)
    product = checked_for_overflow(lambda values: reduced("prod", values, axes), factors)

    def rule(grads: list[Any], _: list[bool]) -> list[Tensor]:
        return [grads[0] * along(axes, in_dtype(factors, "f32"), _products_of_the_others)]

    track([factors], [product], rule, [factors])
    return _finished(product, axes, keepdims, result_dtype([factors]))


def _averaged(total: Tensor, count: float) -> Tensor:
    return total / count if count > 0 else total * math.nan


@tensor_op
def mean(x: Operand, axis: Axes = None, keepdims: bool = False, *, dtype: DTypeLike | None = None) -> Tensor:
    """The mean over an axis, several, or all. That of no values is NaN."""
    x = operand("x", x)
    axes = _axes(x, axis)
    dtype = result_dtype([x], is_float=True) if dtype is None else checks.dtype("dtype", dtype, FLOATS)
    count = math.prod(x.shape[each] for each in axes)
    total = _sum(x if x.is_float else x.astype("f32"), axes)
    return _finished(_averaged(total, count), axes, keepdims, dtype)


def _deviations(x: Tensor, axes: list[int], count: int) -> Tensor:
    """x less its mean, in f32. The first value is taken off first, so that equal values give exact zeros."""
    first = within(x, tuple((0, builtins.min(size, 1) if axis in axes else size) for axis, size in enumerate(x.shape)))
    shifted = compute("deviations", "a - b", [x, first])
    return shifted - _averaged(reduced("sum", shifted, axes), count)


def _spread(x: Tensor, axis: Axes, keepdims: bool, correction: float, is_root: bool) -> Tensor:
    axes = _axes(x, axis)
    count = math.prod(x.shape[each] for each in axes)
    freedom = count - checks.real("correction", correction)
    deviations = untracked(lambda: _deviations(x, axes, count))
    variance = _averaged(reduced("sum", deviations * deviations, axes), freedom)
    output = compute("std", "square_root(a)", [variance]) if is_root else variance

    def rule(grads: list[Any], _: list[bool]) -> list[Tensor]:
        # As in PyTorch, a standard deviation of zero has a gradient of zero.
        expression = "select(0.0, a / b, is_true(b))" if is_root else "2.0 * a"
        return [deviations * _averaged(compute("spread_backward", expression, [grads[0], output]), freedom)]

    track([x], [output], rule, [output] if is_root else [])
    return _finished(output, axes, keepdims, result_dtype([x], is_float=True))


@tensor_op
def var(x: Operand, axis: Axes = None, keepdims: bool = False, *, correction: float = 0) -> Tensor:
    """The variance over an axis, several, or all. The divisor is the count less `correction`, and NaN comes of 0 or less."""
    return _spread(operand("x", x), axis, keepdims, correction, is_root=False)


@tensor_op
def std(x: Operand, axis: Axes = None, keepdims: bool = False, *, correction: float = 0) -> Tensor:
    """The standard deviation, which is the square root of `var`."""
    return _spread(operand("x", x), axis, keepdims, correction, is_root=True)


def _extreme(kind: str, x: Tensor, axis: Axes, keepdims: bool) -> Tensor:
    axes = _axes(x, axis)
    extreme = reduced(kind, x, axes)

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


@tensor_op
def count_nonzero(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """How many values are not zero, over an axis, several, or all, as i32."""
    x = operand("x", x)
    return sum(x if x.dtype == "bool" else x.astype("bool"), axis, keepdims)


@tensor_op
def any(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Whether any value is not zero, over an axis, several, or all."""
    return count_nonzero(x, axis, keepdims) != 0


@tensor_op
def all(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Whether no value is zero, over an axis, several, or all."""
    x = operand("x", x)
    return count_nonzero(x, axis, keepdims) == math.prod(x.shape[each] for each in _axes(x, axis))
