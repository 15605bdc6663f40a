"""What every tensor op starts with: a recorder, and its operands as tensors."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar

import numpy as np

from gpuffn import checks
from gpuffn.data_types import FLOAT32
from gpuffn.errors import ArgumentError, ArgumentTypeError, IndexingError
from gpuffn.ops.overflow import passing_flags_on
from gpuffn.runtime.closure import note_reads
from gpuffn.runtime.current import open_recorder
from gpuffn.runtime.elementwise import number_bits
from gpuffn.runtime.op import device_of, recording
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.signatures import Signature
from gpuffn.runtime.tape import is_taping
from gpuffn.runtime.tensor import Tensor, require_device, tensor, tensors_device
from gpuffn.runtime.tracing import record_noting, signature_of

P = ParamSpec("P")
R = TypeVar("R")
_NUMBERS = (int, float)


def _signature_for_any_number(
    function: object, opened: CommandRecorder | None, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> Signature | None:
    """Beside an f32 tensor, the value of a number changes nothing but a parameter. So one trace serves a time or a count."""
    if len(args) == 2:
        is_first = type(args[0]) in _NUMBERS
        number, other = args if is_first else args[::-1]
        if type(number) in _NUMBERS and abs(number) < 2**31 and isinstance(other, Tensor) and other.dtype is FLOAT32:
            if signature := signature_of((function, is_first, type(number)), opened, (other,), kwargs):
                signature.number = number_bits(number)
            return signature
    return signature_of(function, opened, args, kwargs)


def tensor_op(function: Callable[P, R], overwrites: bool = False, is_one_formula: bool = False) -> Callable[P, R]:
    """It joins the open recorder, all or nothing. With none open, it is queued by itself.

    With `overwrites`, it assigns to its first operand. With `is_one_formula`, it records one elementwise op on its operands.
    """
    sign = _signature_for_any_number if is_one_formula else signature_of

    @functools.wraps(function)
    def op(*args: P.args, **kwargs: P.kwargs) -> R:
        opened = open_recorder()
        # A step of the tape holds the call's own tensors, so there only the launchers below are traced.
        signature = None if is_taping() else sign(function, opened, args, kwargs)
        if signature and signature.trace and (opened or signature.is_ready):
            result: R = signature.trace.record(opened, signature) if opened else signature.trace.run(signature)
            return result
        operands = (*args, *kwargs.values())
        note_reads(operands)

        def as_written() -> R:
            return passing_flags_on(lambda: function(*args, **kwargs), operands, overwrites)

        device = device_of(operands)
        return recording(None, device, function.__name__, lambda active: record_noting(active, signature, as_written))

    op.is_tensor_op = True  # type: ignore[attr-defined]
    return op


def recorder() -> CommandRecorder:
    """Within a `tensor_op`."""
    found: CommandRecorder = open_recorder()
    return found


def operand(name: str, value: object) -> Tensor:
    """A tensor or a view as it is; an array is uploaded."""
    if not isinstance(value, Tensor):
        values: Any = value if tensors_device(value) else checks.array(name, value)
        return tensor(values, device=recorder().device)
    require_device(name, value.device, recorder().device)
    return value


def float_operand(name: str, value: object) -> Tensor:
    if not tensors_device(value) and (values := checks.array(name, value)).dtype != np.float16:
        return tensor(values, "f32", device=recorder().device)
    found = operand(name, value)
    return found if found.is_float else found.astype("f32")


def checked_axis(axis: object, rank: int, name: str = "axis") -> int:
    if not rank:
        raise IndexingError(f"{name} needs a tensor with an axis, got one of shape ()")
    if isinstance(axis, int) and not -rank <= axis < rank:
        raise IndexingError(f"{name} must be from {-rank} to {rank - 1}, got {axis}")
    return checks.integer(name, axis, -rank, rank - 1) % rank


def checked_axes(axes: object, rank: int, name: str = "axis") -> list[int]:
    found = [checked_axis(axis, rank, name) for axis in (axes if isinstance(axes, Sequence) else [axes])]
    if len(set(found)) < len(found):
        raise IndexingError(f"{name} must not repeat an axis, got {axes}")
    return found


def broadcast_shape(*shapes: tuple[int, ...]) -> tuple[int, ...]:
    if len(set(shapes)) == 1:
        return shapes[0]
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise ArgumentError(f"operands must broadcast together, got shapes {' and '.join(map(str, shapes))}") from None


def broadcast(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    """A view that repeats values. It is only for reading, and the tape never sees it."""
    if x.shape == shape:
        return x
    strides = tuple(0 if size == 1 else stride for size, stride in zip(x.shape, x.strides, strict=True))
    return x.restrided(shape, (0,) * (len(shape) - x.ndim) + strides)


def summed_to(grad: Tensor, shape: tuple[int, ...]) -> Tensor:
    """The gradient of an operand of `shape` that was broadcast."""
    padded = (1,) * (grad.ndim - len(shape)) + shape
    axes = [axis for axis, size in enumerate(padded) if size != grad.shape[axis]]
    return (grad.sum(axes) if axes else grad).reshape(shape)


def tensor_list(name: str, values: object) -> list[Tensor]:
    if not isinstance(values, Sequence) or isinstance(values, str) or not values:
        raise ArgumentTypeError(f"{name} must be a list of tensors that is not empty, got {values!r:.60}")
    return [operand(f"{name}[{index}]", value) for index, value in enumerate(values)]
