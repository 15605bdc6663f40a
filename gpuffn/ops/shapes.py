"""The views and joins from which other rearrangements are made."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpuffn import checks
from gpuffn.errors import ArgumentError
from gpuffn.kernels.operands import Operand
from gpuffn.ops.common import (
    broadcast,
    broadcast_shape,
    checked_axes,
    checked_axis,
    recorder,
    summed_to,
    tensor_list,
    tensor_op,
)
from gpuffn.ops.elementwise import common_dtype
from gpuffn.runtime.elementwise import record_elementwise
from gpuffn.runtime.strides import within
from gpuffn.runtime.tape import track
from gpuffn.runtime.tensor import Tensor


def _checked_sizes(x: Tensor, shape: int | Sequence[int]) -> tuple[int, ...]:
    """With any -1 worked out."""
    if type(shape) is tuple and {*map(type, shape)} == {int} and min(shape) > 0 and math.prod(shape) == x.size:
        return shape
    try:
        return np.broadcast_to(0, x.shape).reshape(shape).shape
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"shape must have the {x.size} elements of {x.shape}, got {shape}") from error


def reshape(x: Tensor, shape: int | Sequence[int]) -> Tensor:
    sizes = _checked_sizes(x, shape)
    if x.is_contiguous:
        output = x.span(0, *sizes)
    else:
        # NumPy works out the strides, on an array of bytes that it never reads.
        layout = np.lib.stride_tricks.as_strided(np.zeros(1, np.uint8), x.shape, x.strides)
        try:
            output = x.restrided(sizes, layout.reshape(sizes, copy=False).strides)
        except ValueError:
            return reshape(x.astype(x.dtype), sizes)
    track([x], [output], lambda grads, _: [grads[0].reshape(x.shape)])
    return output


def broadcast_to(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    if x.shape == shape:
        return x
    if broadcast_shape(x.shape, shape) != shape:
        raise ArgumentError(f"a tensor of shape {x.shape} must broadcast to {shape}")
    output = broadcast(x, shape)
    track([x], [output], lambda grads, _: [summed_to(grads[0], x.shape)])
    return output


def transpose(x: Tensor, axes: int | Sequence[int] | None = None) -> Tensor:
    order = list(range(x.ndim))[::-1] if axes is None else checked_axes(axes, x.ndim, "axes")
    if len(order) != x.ndim:
        raise ArgumentError(f"axes must be an order of all {x.ndim} axes, as in NumPy, got {axes}")
    output = x.restrided(tuple(map(x.shape.__getitem__, order)), tuple(map(x.strides.__getitem__, order)))
    track([x], [output], lambda grads, _: [transpose(grads[0], np.argsort(order).tolist())])
    return output


def swap_axes(x: Tensor, first: int, second: int) -> Tensor:
    order = list(range(x.ndim))
    order[first], order[second] = order[second], order[first]
    return transpose(x, order)


@tensor_op
def concat(tensors: Sequence[Operand], axis: int | None = 0) -> Tensor:
    """The tensors joined along an axis that they have. With None, they are flattened first."""
    parts = tensor_list("tensors", tensors)
    if axis is None:
        return concat([reshape(part, -1) for part in parts])
    axis = checked_axis(axis, parts[0].ndim)
    if len({(part.ndim, part.shape[:axis], part.shape[axis + 1 :]) for part in parts}) > 1:
        raise ArgumentError(f"tensors must differ along axis {axis} alone, got shapes {[part.shape for part in parts]}")
    starts = [0, *itertools.accumulate(part.shape[axis] for part in parts)]
    shape = *parts[0].shape[:axis], starts[-1], *parts[0].shape[axis + 1 :]
    output = recorder().empty(shape, common_dtype(parts))
    places = [
        tuple((start * (each == axis), size) for each, size in enumerate(part.shape))
        for part, start in zip(parts, starts, strict=False)
    ]
    for part, place in zip(parts, places, strict=True):
        record_elementwise(recorder(), "concat", "a", [part], within(output, place))

    def rule(grads: list[Any], _: list[bool]) -> list[Tensor]:
        return [within(grads[0], place) for place in places]

    track(parts, [output], rule)
    return output


@tensor_op
def stack(tensors: Sequence[Operand], axis: int = 0) -> Tensor:
    """Tensors of one shape, joined along a new axis."""
    parts = tensor_list("tensors", tensors)
    shape, axis = parts[0].shape, checked_axis(axis, parts[0].ndim + 1)
    for index, part in enumerate(parts):
        checks.same_shape(f"tensors[{index}]", part.shape, shape)
    return concat([reshape(part, (*shape[:axis], 1, *shape[axis:])) for part in parts], axis)
