"""Writing into a tensor or a view: what in-place operators and assignment come to."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from gpuffn.errors import ArgumentError, ArgumentTypeError
from gpuffn.ops.common import operand, recorder, tensor_op
from gpuffn.ops.shapes import broadcast_to
from gpuffn.runtime.elementwise import record_elementwise
from gpuffn.runtime.tape import track_write, write_in_place
from gpuffn.runtime.tensor import Tensor, convert, tensor, tensors_device

_KINDS = {"bool": 0, "i32": 1, "u32": 1}
_FLOAT_KIND = 2


def value_for(target: Tensor, value: object) -> Tensor:
    """A value to be written, in the target's dtype."""
    if tensors_device(value):
        found = operand("value", value)
        return found if found.dtype == target.dtype else found.astype(target.dtype)
    return tensor(value, target.dtype, device=target.device)  # type: ignore[arg-type]


def fitted(value: Tensor, shape: tuple[int, ...]) -> Tensor:
    """As in NumPy, a value that is assigned may have more leading axes of 1 than its place."""
    while value.ndim > len(shape) and value.shape[0] == 1:
        value = value[0]
    return broadcast_to(value, shape)


def prepare_write(target: Tensor) -> None:
    operand("target", target)
    repeats = any(size > 1 and not stride for size, stride in zip(target.shape, target.strides, strict=True))
    if repeats and target.size:
        raise ArgumentError("A broadcast view cannot be written, since its elements share their places. Copy it first.")
    recorder().restore_on_replay(target.memory)


@functools.partial(tensor_op, overwrites=True)
def assign(target: Tensor, value: object) -> Tensor:
    """Replace the target's values, with broadcasting. Returns the target."""
    prepare_write(target)
    if isinstance(value, int | float | np.number | np.bool_):
        number = convert("value", value, target.dtype).item()
        write_in_place(target, lambda: record_elementwise(recorder(), "fill", "a", [number], target))
        track_write(target, None)
    else:
        source = fitted(value_for(target, value), target.shape)
        recorder().copy(source, target)
    return target


@tensor_op
def update(target: Tensor, function: Callable[[Any, Any], Tensor], other: object) -> Tensor:
    """An in-place operator."""
    result = function(target, other)
    if result.shape != target.shape:
        raise ArgumentError(f"an in-place operator must keep the shape {target.shape}, got {result.shape}")
    if _KINDS.get(result.dtype, _FLOAT_KIND) > _KINDS.get(target.dtype, _FLOAT_KIND):
        raise ArgumentTypeError(f"an in-place operator on {target.dtype} cannot hold its result, of {result.dtype}")
    return assign(target, result)
