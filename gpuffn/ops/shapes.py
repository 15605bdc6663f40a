"""Making tensors, and rearranging them."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from gpuffn import checks
from gpuffn.errors import ArgumentError
from gpuffn.kernels.operands import Operand
from gpuffn.ops.common import checked_axes, checked_axis, recorder, tensor_list, tensor_op
from gpuffn.ops.elementwise import common_dtype
from gpuffn.runtime.device import Device
from gpuffn.runtime.elementwise import record_elementwise
from gpuffn.runtime.strides import within
from gpuffn.runtime.tape import track
from gpuffn.runtime.tensor import Tensor, tensor, zeros


def ones(shape: int | tuple[int, ...], dtype: DTypeLike = "f32", *, device: Device | None = None) -> Tensor:
    """A tensor of ones."""
    result = zeros(shape, dtype, device=device)
    result.write(np.broadcast_to(np.uint8(1), result.shape))
    return result


def arange(
    start: float,
    stop: float | None = None,
    step: float = 1,
    dtype: DTypeLike | None = None,
    *,
    device: Device | None = None,
) -> Tensor:
    """Evenly spaced values, as `np.arange` gives them: i32 from integers, and otherwise f32."""
    first, last = (0, start) if stop is None else (start, stop)
    if not checks.real("step", step):
        raise ArgumentError("step must not be 0")
    if (count := (checks.real("stop", last) - checks.real("start", first)) / step) > 2**31:
        raise ArgumentError(f"arange must give at most 2³¹ values, got {count:.3g}")
    return tensor(np.arange(first, last, step), dtype, device=device)


def reshape(x: Tensor, shape: int | Sequence[int]) -> Tensor:
    try:
        sizes = np.broadcast_to(0, x.shape).reshape(shape).shape
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"shape must have the {x.size} elements of {x.shape}, got {shape}") from error
    if x.is_contiguous:
        output = x.span(0, *sizes)
    elif [size for size in sizes if size != 1] == [size for size in x.shape if size != 1]:
        strides = (stride for size, stride in zip(x.shape, x.strides, strict=True) if size != 1)
        output = x.restrided(sizes, tuple(0 if size == 1 else next(strides) for size in sizes))
    else:
        return reshape(x.astype(x.dtype), sizes)
    track([x], [output], lambda grads, _: [grads[0].reshape(x.shape)])
    return output


def transpose(x: Tensor, axes: int | Sequence[int] | None = None) -> Tensor:
    order = list(range(x.ndim))[::-1] if axes is None else checked_axes(axes, x.ndim, "axes")
    if len(order) != x.ndim:
        raise ArgumentError(f"axes must be an order of all {x.ndim} axes, as in NumPy, got {axes}")
    output = x.restrided(tuple(x.shape[axis] for axis in order), tuple(x.strides[axis] for axis in order))
    track([x], [output], lambda grads, _: [transpose(grads[0], np.argsort(order).tolist())])
    return output


def swap_axes(x: Tensor, first: int, second: int) -> Tensor:
    order = list(range(x.ndim))
    order[first], order[second] = order[second], order[first]
    return transpose(x, order)


@tensor_op
def concat(tensors: Sequence[Operand], axis: int = 0) -> Tensor:
    """The tensors joined along an axis that they have."""
    parts = tensor_list("tensors", tensors)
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
