"""Running sums and products, and the differences that undo a running sum."""

import math
from typing import Any

from numpy.typing import DTypeLike

from gpuffn import checks
from gpuffn.errors import ArgumentError
from gpuffn.kernels.operands import Operand
from gpuffn.kernels.scan import record_scan
from gpuffn.ops.common import checked_axis, operand, recorder, tensor_op
from gpuffn.ops.elementwise import compute, result_dtype
from gpuffn.ops.overflow import checked_for_overflow
from gpuffn.ops.reductions import in_dtype
from gpuffn.ops.shapes import broadcast_to, concat
from gpuffn.runtime.elementwise import WGSL_TYPES, record_elementwise
from gpuffn.runtime.tape import track
from gpuffn.runtime.tensor import Tensor
from gpuffn.verify.families import SCANS
from gpuffn.verify.proof import proving

_record_scan = proving(record_scan, SCANS)


def _scanned(kind: str, x: Tensor, axis: int, is_exclusive: bool = False, is_reversed: bool = False) -> Tensor:
    """In f32, i32 or u32, and with no gradient."""
    dtype = WGSL_TYPES[result_dtype([x])]
    # The words of a bool are those of an i32.
    values = recorder().contiguous(x) if x.dtype in (dtype, "bool") else compute("astype", "a", [x], dtype, None)
    sizes = math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])
    columns = Tensor(values.memory, sizes, dtype, values.start)
    return _record_scan(recorder(), kind, columns, is_exclusive, is_reversed).span(0, *x.shape)


def _sums_from_the_end(x: Tensor, axis: int) -> Tensor:
    return _scanned("sum", x, axis, is_reversed=True)


def _product_gradient(x: Tensor, axis: int, grad: Tensor) -> Tensor:
    """Each product is divided by its factor. The first zero cannot be, so its products are taken with 1 in its place."""
    zeros_before = _scanned("sum", x == 0, axis, is_exclusive=True)
    factors = compute("cumulative_prod_backward", "select(a, 1.0, !is_true(a) && b == 0.0)", [x, zeros_before])
    weighted = grad * _scanned("prod", factors, axis)
    # A value before the first zero has no effect on the products from that zero on.
    reached = compute("cumulative_prod_backward", "select(0.0, a, is_true(b) && c == 0.0)", [weighted, x, zeros_before])
    quotients = _sums_from_the_end(reached, axis) / factors
    slopes = compute(
        "cumulative_prod_backward", "select(a, b, is_true(c))", [_sums_from_the_end(weighted, axis), quotients, x]
    )
    return compute("cumulative_prod_backward", "select(0.0, a, b == 0.0)", [slopes, zeros_before])


def _with_length(shape: tuple[int, ...], axis: int, length: int) -> tuple[int, ...]:
    return (*shape[:axis], length, *shape[axis + 1 :])


def _cumulative(kind: str, x: Tensor, axis: int | None, dtype: DTypeLike | None, include_initial: bool) -> Tensor:
    if axis is None and x.ndim > 1:
        raise ArgumentError(f"axis must be given for a tensor with several axes, got shape {x.shape}")
    x = in_dtype(x if x.ndim else x.reshape(1), dtype)
    along_axis = checked_axis(0 if axis is None else axis, x.ndim)
    output = checked_for_overflow(lambda values: _scanned(kind, values, along_axis), x)

    def rule(grads: list[Any], _: list[bool]) -> list[Tensor]:
        if kind == "sum":
            return [_sums_from_the_end(grads[0], along_axis)]
        return [_product_gradient(x, along_axis, grads[0])]

    track([x], [output], rule, [x] if kind == "prod" else [])
    result = output
    if include_initial:
        initial = recorder().empty(_with_length(x.shape, along_axis, 1), output.dtype)
        record_elementwise(recorder(), "fill", "a", [int(kind == "prod")], initial)
        result = concat([initial, output], axis=along_axis)
    return in_dtype(result, result_dtype([x]))


@tensor_op
def cumulative_sum(
    x: Operand, axis: int | None = None, dtype: DTypeLike | None = None, *, include_initial: bool = False
) -> Tensor:
    """The running sum along an axis, which a vector need not name. With `include_initial` it starts with a 0."""
    return _cumulative("sum", operand("x", x), axis, dtype, include_initial)


@tensor_op
def cumulative_prod(
    x: Operand, axis: int | None = None, dtype: DTypeLike | None = None, *, include_initial: bool = False
) -> Tensor:
    """The running product along an axis, which a vector need not name. With `include_initial` it starts with a 1."""
    return _cumulative("prod", operand("x", x), axis, dtype, include_initial)


@tensor_op
def cumsum(x: Operand, axis: int | None = None, dtype: DTypeLike | None = None) -> Tensor:
    """The running sum along an axis, or with no axis that of the flattened tensor, as in NumPy."""
    x = operand("x", x)
    return cumulative_sum(x.reshape(-1) if axis is None else x, axis, dtype)


def _edge(name: str, value: Operand, x: Tensor, axis: int) -> Tensor:
    """What `diff` joins to x. A single value stands for a whole slice."""
    if isinstance(value, int | float):
        dtype = "bool" if isinstance(value, bool) and x.dtype == "bool" else result_dtype([x, value])
        value = compute("fill", "a", [value], dtype, None)
    edge = operand(name, value)
    return edge if edge.ndim else broadcast_to(edge, _with_length(x.shape, axis, 1))


@tensor_op
def diff(
    x: Operand, n: int = 1, axis: int = -1, prepend: Operand | None = None, append: Operand | None = None
) -> Tensor:
    """Each value less the one before it along an axis, `n` times over. For bools it tells whether they differ."""
    x = operand("x", x)
    axis = checked_axis(axis, x.ndim)
    n = checks.integer("n", n, 0)
    before = [] if prepend is None else [_edge("prepend", prepend, x, axis)]
    after = [] if append is None else [_edge("append", append, x, axis)]
    result = concat([*before, x, *after], axis=axis) if before or after or not n else x
    leading = (slice(None),) * axis
    for _ in range(min(n, result.shape[axis])):
        later = result[(*leading, slice(1, None))]
        earlier = result[(*leading, slice(None, -1))]
        result = later != earlier if result.dtype == "bool" else later - earlier
    return result
