"""Sums, products, moments, extremes and counts, over any axes."""

import builtins
import math
from typing import Any

from numpy.typing import DTypeLike

from gpuffn import checks
from gpuffn.errors import ArgumentError
from gpuffn.kernels.operands import Operand
from gpuffn.kernels.reduce import record_moments, record_reduce, record_tied_extreme
from gpuffn.kernels.scan import record_scan
from gpuffn.ops import widening
from gpuffn.ops.common import broadcast, checked_axes, operand, recorder, tensor_op
from gpuffn.ops.elementwise import compute, result_dtype
from gpuffn.ops.overflow import checked_for_overflow
from gpuffn.ops.rows import along, in_memory_order
from gpuffn.runtime.operators import Axes
from gpuffn.runtime.tape import is_taping, track
from gpuffn.runtime.tensor import FLOATS, Tensor
from gpuffn.verify.families import REDUCTIONS, SCANS
from gpuffn.verify.proof import proving

_record_reduce = proving(record_reduce, REDUCTIONS)
_record_moments = proving(record_moments, REDUCTIONS)
_record_tied_extreme = proving(record_tied_extreme, REDUCTIONS)
_record_scan = proving(record_scan, SCANS)


def _axes(x: Tensor, axis: Axes) -> list[int]:
    return list(range(x.ndim)) if axis is None else sorted(checked_axes(axis, x.ndim))


def reduced(kind: str, x: Tensor, axes: list[int], divisor: float = 1.0) -> Tensor:
    """The kernel alone, with the axes kept as 1."""
    return in_memory_order(x, axes, lambda values, own: [_record_reduce(recorder(), kind, values, own, divisor)])[0]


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
    columns = rows.span(0, *rows.shape, 1)
    before = _record_scan(recorder(), "prod", columns, is_exclusive=True)
    after = _record_scan(recorder(), "prod", columns, is_exclusive=True, is_reversed=True)
    return before * after


@tensor_op
def prod(x: Operand, axis: Axes = None, keepdims: bool = False, *, dtype: DTypeLike | None = None) -> Tensor:
    """The product over an axis, several, or all. An integer product that overflows cannot be read."""
    factors = in_dtype(operand("x", x), dtype)
    axes = _axes(factors, axis)
    product = checked_for_overflow(lambda values: reduced("prod", values, axes), factors)

    def rule(grads: list[Any], _: list[bool]) -> list[Tensor]:
        return [grads[0] * along(axes, in_dtype(factors, "f32"), lambda rows: [_products_of_the_others(rows)])[0]]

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
    values = x if x.is_float else x.astype("f32")
    average = reduced("sum", values, axes, count) if count else reduced("sum", values, axes) * math.nan
    track([values], [average], lambda grads, _: [broadcast(_averaged(grads[0], count), x.shape)])
    return _finished(average, axes, keepdims, dtype)


def _spread(x: Tensor, axis: Axes, keepdims: bool, correction: float, is_root: bool) -> Tensor:
    axes = _axes(x, axis)
    freedom = math.prod(x.shape[each] for each in axes) - checks.real("correction", correction)
    spread, origin, offset = in_memory_order(
        x if x.is_float else x.astype("f32"),
        axes,
        lambda values, own: _record_moments(recorder(), values, own, freedom if freedom > 0 else 1.0, is_root),
    )
    output = spread if freedom > 0 else spread * math.nan

    def rule(grads: list[Any], _: list[bool]) -> list[Tensor]:
        # As in PyTorch, a standard deviation of zero has a gradient of zero.
        expression = "select(0.0, a / b, is_true(b))" if is_root else "2.0 * a"
        slope = _averaged(compute("spread_backward", expression, [grads[0], output]), freedom)
        return [compute("deviations", "(a - b) - c", [x, origin, offset]) * slope]

    track([x], [output], rule, [x, output] if is_root else [x])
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
    if not builtins.all(x.shape[each] for each in axes):
        raise ArgumentError(f"{kind} needs values along its axes, got shape {x.shape}")
    if not (x.is_float and is_taping()):
        return _finished(reduced(kind, x, axes), axes, keepdims, x.dtype)
    extreme, ties = in_memory_order(x, axes, lambda values, own: _record_tied_extreme(recorder(), kind, values, own))

    def rule(grads: list[Any], _: list[bool]) -> list[Tensor]:
        """Equal values share it, as in PyTorch's `amax`."""
        share = compute("extreme_backward", "select(a / b, nan(), is_nan(c))", [grads[0], ties, extreme])
        return [compute("extreme_backward", "f32(a == b) * c", [x, extreme, share])]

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


def _tested(kind: str, x: Tensor, axis: Axes, keepdims: bool) -> Tensor:
    axes = _axes(x, axis)
    result = reduced(kind, x, axes)
    return _finished(result, axes, keepdims, result.dtype)


@tensor_op
def count_nonzero(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """How many values are not zero, over an axis, several, or all, as i32."""
    return _tested("count", operand("x", x), axis, keepdims)


@tensor_op
def any(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Whether any value is not zero, over an axis, several, or all."""
    return _tested("any", operand("x", x), axis, keepdims)


@tensor_op
def all(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Whether no value is zero, over an axis, several, or all."""
    return _tested("all", operand("x", x), axis, keepdims)
