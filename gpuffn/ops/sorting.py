"""Sorting, and the largest few."""

import math
from typing import Any, NamedTuple

import numpy as np

from gpuffn import checks
from gpuffn.errors import ArgumentError
from gpuffn.kernels.operands import MAX_CLASSES, Operand
from gpuffn.kernels.sort import record_sort, record_top_k
from gpuffn.ops.common import checked_axis, operand, recorder, tensor_op
from gpuffn.ops.elementwise import compute
from gpuffn.ops.indexing import scattered
from gpuffn.ops.rows import along
from gpuffn.ops.widening import in_dtype
from gpuffn.runtime.tape import track, untracked
from gpuffn.runtime.tensor import Tensor
from gpuffn.verify.families import SORTING
from gpuffn.verify.proof import proving

_record_sort = proving(record_sort, SORTING)
_record_top_k = proving(record_top_k, SORTING)


def _comparable(x: Tensor) -> Tensor:
    """With no gradient, and in a dtype of 32 bits."""
    return untracked(lambda: in_dtype(x, "f32")) if x.is_float else x


def _taken_values(x: Tensor, values: Tensor, indices: Tensor, axis: int) -> Tensor:
    """`values` in x's dtype and with their gradient. They are those of x at distinct `indices` along an axis."""
    output = in_dtype(values, x.dtype)

    def rule(grads: list[Any], _: list[bool]) -> list[Tensor]:
        outer = math.prod(x.shape[:axis])
        inner = math.prod(x.shape[axis + 1 :])
        starts = np.arange(outer).reshape(outer, 1, 1) * x.shape[axis] * inner + np.arange(inner)
        rows = indices.reshape(outer, indices.shape[axis], inner)
        places = compute("indices", "a * b + c", [rows, inner, operand("starts", starts)], "u32", "u32")
        return [scattered(grads[0], places, x.shape, are_distinct=True)]

    track([x], [output], rule, [indices])
    return output


@tensor_op
def argsort(x: Operand, axis: int = -1, *, descending: bool = False, stable: bool = True) -> Tensor:
    """i32: the indices that sort x along an axis. Equal values always keep their order, and NaN counts as largest."""
    x = operand("x", x)
    axes = [checked_axis(axis, x.ndim)]
    return along(axes, _comparable(x), lambda rows: _record_sort(recorder(), rows, bool(descending))[1:])[0]


@tensor_op
def sort(x: Operand, axis: int = -1, *, descending: bool = False, stable: bool = True) -> Tensor:
    """A copy that is sorted along an axis. Equal values always keep their order, and NaN counts as largest."""
    x = operand("x", x)
    axis = checked_axis(axis, x.ndim)
    values, indices = along([axis], _comparable(x), lambda rows: _record_sort(recorder(), rows, bool(descending)))
    return _taken_values(x, values, indices, axis)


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
    matrix = recorder().contiguous(_comparable(x)).span(0, rows, length)
    values, indices = (each.span(0, *shape) for each in _record_top_k(recorder(), matrix, k))
    return TopK(_taken_values(x, values, indices, x.ndim - 1), indices)
