"""Finding places: of extremes, of true values, and in a sorted tensor."""

import math
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from gpuffn import checks
from gpuffn.errors import ArgumentError, ArgumentTypeError, StateError
from gpuffn.kernels.gather import record_gather
from gpuffn.kernels.operands import Operand
from gpuffn.kernels.search import record_search
from gpuffn.ops import reductions
from gpuffn.ops.common import checked_axis, operand, recorder, tensor_op
from gpuffn.ops.cumulative import cumsum
from gpuffn.ops.elementwise import compute
from gpuffn.runtime.current import open_recorder
from gpuffn.runtime.op import submitted
from gpuffn.runtime.tape import untracked
from gpuffn.runtime.tensor import Tensor, tensor
from gpuffn.verify.families import SEARCH
from gpuffn.verify.indexing import GatherUse
from gpuffn.verify.proof import proving

_record_gather = proving(record_gather, GatherUse())
_record_search = proving(record_search, SEARCH)

R = TypeVar("R")


def _place_of_extreme(kind: str, x: Tensor, axis: int | None, keepdims: bool) -> Tensor:
    if axis is None:
        return _place_of_extreme(kind, x.reshape(-1), 0, False).reshape([1] * x.ndim if keepdims else [])
    axis = checked_axis(axis, x.ndim)
    if not x.shape[axis]:
        raise ArgumentError(f"{kind} needs values along its axis, got shape {x.shape}")
    places = reductions.reduced(kind, x, [axis])
    return places if keepdims else places.reshape(x.shape[:axis] + x.shape[axis + 1 :])


@tensor_op
def argmax(x: Operand, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """i32: the first index of the largest value or of NaN along an axis, or with no axis in the flattened tensor."""
    return _place_of_extreme("argmax", operand("x", x), axis, keepdims)


@tensor_op
def argmin(x: Operand, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """i32: the first index of the smallest value or of NaN along an axis, or with no axis in the flattened tensor."""
    return _place_of_extreme("argmin", operand("x", x), axis, keepdims)


def sought(name: str, value: Operand) -> Tensor:
    """`operand`, which also takes a Python integer that is past the range of i32."""
    if isinstance(value, int) and not -(2**31) <= value < 2**31:
        value = np.uint32(value) if 0 < value < 2**32 else float(value)
    return operand(name, value)


def _in_sorter_order(table: Tensor, sorter: Tensor) -> Tensor:
    checks.same_shape("sorter", sorter.shape, table.shape)
    if sorter.dtype not in ("i32", "u32"):
        raise ArgumentTypeError(f"sorter must hold indices, got a tensor of {sorter.dtype}")
    indices = compute("indices", "select(a, a + b, a < 0)", [sorter, table.size], "u32", "i32")
    return _record_gather(recorder(), recorder().contiguous(table), indices, recorder().empty(table.shape, table.dtype))


@tensor_op
def searchsorted(x1: Operand, x2: Operand, side: str = "left", sorter: Operand | None = None) -> Tensor:
    """i32: where each value of x2 would go in the ascending vector x1, to the left or the right of those equal to it.

    If x1 is not sorted, `sorter` has the indices that sort it.
    """
    table = operand("x1", x1)
    values = sought("x2", x2)
    counts_equal = checks.choice("side", side, ("left", "right")) == "right"
    if table.ndim != 1:
        raise ArgumentError(f"x1 must have one axis, got shape {table.shape}")
    if sorter is not None:
        table = _in_sorter_order(table, operand("sorter", sorter))
    dtype = "f32" if table.is_float or values.is_float else "u32" if table.dtype == "u32" else "i32"
    keys = recorder().contiguous(reductions.in_dtype(table, dtype))
    queries = recorder().contiguous(reductions.in_dtype(values, dtype))
    places = _record_search(recorder(), keys, queries, recorder().empty(values.shape, "i32"), counts_equal)
    if {dtype, values.dtype} != {"i32", "u32"}:
        return places
    # An integer that the table's dtype cannot hold lies before all of the table, or after it.
    outside = table.size if dtype == "i32" else 0
    return compute("searchsorted", "select(a, c, b < 0)", [places, values, outside], "i32", "i32")


def computed_now(name: str, x: Tensor, work: Callable[[], R]) -> R:
    """Submit `work` at once and with no tape, since the shape of the result of the op `name` depends on x's values."""
    awaited = x.memory.awaited()
    if awaited and awaited.state == "open":
        raise StateError(
            f"The shape of the result of {name} depends on values that the open recording {awaited.label!r} has not "
            "computed yet, so a graph could not hold it. Use `where`, which keeps the shape, or end the recording first."
        )
    x.require_values()
    result = submitted(x.device, name, lambda _: untracked(work))
    if opened := open_recorder():
        opened.sized_by_values = name
    return result


def read_size(name: str, count: Tensor) -> int:
    """Wait for the sum of `count`, which has integers or bools, as a size for the result of the op `name`."""
    return int(computed_now(name, count, count.sum))


def on_device(name: str, x: Operand) -> Tensor:
    """`operand`, for an op that may have no recorder."""
    if open_recorder():
        return operand(name, x)
    return x if isinstance(x, Tensor) else tensor(checks.array(name, x))


def true_places(mask: Tensor, name: str = "a mask's selection") -> Tensor:
    """The flat indices, as i32, of the values that are not zero. Only their number is read from the GPU."""
    counts = computed_now(name, mask, lambda: cumsum(mask if mask.dtype == "bool" else mask.astype("bool")))
    size = int(counts[-1]) if counts.size else 0

    def search() -> Tensor:
        # Before the true value with the number k lie all the running counts of k or less.
        table = Tensor(counts.memory, counts.shape, "u32", counts.start)
        return _record_search(recorder(), table, None, recorder().empty(size, "i32"), counts_equal=True)

    return computed_now(name, mask, search)


@tensor_op
def _unravelled(places: Tensor, shape: tuple[int, ...]) -> tuple[Tensor, ...]:
    return tuple(
        compute("nonzero", "a / b % c", [places, math.prod(shape[axis + 1 :]), size], "i32", "u32")
        for axis, size in enumerate(shape)
    )


def nonzero(x: Operand) -> tuple[Tensor, ...]:
    """The indices of the values that are not zero, as a tensor of i32 for each axis. It waits for the GPU."""
    x = on_device("x", x)
    if not x.ndim:
        raise ArgumentError("x must have an axis, got a tensor of shape ()")
    places = true_places(x, "nonzero")
    return (places,) if x.ndim == 1 else _unravelled(places, x.shape)
