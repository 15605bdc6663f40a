"""Sorting, and the largest few."""

import math
from typing import Any, NamedTuple

import numpy as np

from gpuffn import checks
from gpuffn.errors import ArgumentError
from gpuffn.kernels.operands import MAX_CLASSES, Operand
from gpuffn.kernels.sort import record_argsort, record_top_k
from gpuffn.ops.common import checked_axis, operand, recorder, tensor_op
from gpuffn.ops.elementwise import compute
from gpuffn.ops.indexing import gather, scattered
from gpuffn.ops.rows import along
from gpuffn.ops.searching import sort_keys
from gpuffn.runtime.tape import track
from gpuffn.runtime.tensor import Tensor


@tensor_op
def argsort(x: Operand, axis: int = -1, *, descending: bool = False, stable: bool = True) -> Tensor:
    """i32: the indices that sort x along an axis. Equal values always keep their order, and NaN counts as largest."""
    x = operand("x", x)
    axes = [checked_axis(axis, x.ndim)]
    return along(axes, sort_keys(x, reverse=not descending), lambda keys: record_argsort(recorder(), keys))


@tensor_op
def sort(x: Operand, axis: int = -1, *, descending: bool = False, stable: bool = True) -> Tensor:
    """A copy that is sorted along an axis. Equal values always keep their order, and NaN counts as largest."""
    x = operand("x", x)
    axis = checked_axis(axis, x.ndim)
    order = argsort(x, axis, descending=descending)
    outer = math.prod(x.shape[:axis])
    inner = math.prod(x.shape[axis + 1 :])
    starts = operand("starts", np.arange(outer).reshape(outer, 1, 1) * x.shape[axis] * inner)
    places = order.reshape(outer, x.shape[axis], inner) * inner + starts
    places = compute("sort", "a + b", [places, operand("columns", np.arange(inner))], "u32", "u32")
    # The values are gathered, since a key has lost the sign of a zero.
    return gather(x.reshape(-1), places.reshape(x.shape))


class TopK(NamedTuple):
    values: Tensor
    indices: Tensor


@tensor_op
def topk(x: Operand, k: int) -> TopK:
    """The k largest values along the last axis, the largest first, and their indices as i32. NaN counts as largest."""
    x = operand("x", x)
    length = x.shape[checked_axis(-1, x.ndim)]
    limit = min(MAX_CLASSES, x.device.span_bytes // 4)
    if length > limit:
        raise ArgumentError(f"x must have a last axis of at most {limit} values, got shape {x.shape}")
    shape = (*x.shape[:-1], checks.integer("k", k, 0, length))
    rows = math.prod(x.shape[:-1])
    if not k:
        return TopK(recorder().empty(shape, x.dtype), recorder().empty(shape, "i32"))
    keys, indices = (each.span(0, *shape) for each in record_top_k(recorder(), sort_keys(x).span(0, rows, length), k))
    expression = "from_sort_key(a)" if x.is_float else "a ^ 0x80000000u" if x.dtype == "i32" else "a"
    values = compute("topk", expression, [keys], x.dtype, None)

    def rule(grads: list[Any], _: list[bool]) -> list[Tensor]:
        places = indices + length * np.arange(rows).reshape(*shape[:-1], 1)
        return [scattered(grads[0], places.astype("u32"), x.shape)]

    track([x], [values], rule, [indices])
    return TopK(values, indices)
