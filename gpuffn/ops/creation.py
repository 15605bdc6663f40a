"""Making tensors."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from gpuffn import checks
from gpuffn.errors import ArgumentError, ArgumentTypeError
from gpuffn.kernels.operands import Operand
from gpuffn.ops.common import broadcast_shape, operand, tensor_op
from gpuffn.ops.elementwise import compute, where
from gpuffn.ops.shapes import broadcast_to, stack
from gpuffn.runtime.device import Device
from gpuffn.runtime.elementwise import record_elementwise
from gpuffn.runtime.op import submitted
from gpuffn.runtime.tensor import DTYPES, Tensor, convert, natural_dtype, tensor, tensors_device, zeros

_WORTH_A_DISPATCH = 1 << 14  # values, which would otherwise cross the bus
Shape = int | tuple[int, ...]


def from_tensors(values: Any, dtype: DTypeLike | None, device: Device) -> Tensor:
    """A copy of a tensor, or of nested lists with tensors in them. It is made on the device, and has a gradient."""
    if isinstance(values, list | tuple):
        joined = stack([asarray(each, device=device) for each in values])
        return joined if dtype is None else astype(joined, dtype, copy=False)
    return astype(values, values.dtype if dtype is None else dtype)


def asarray(
    obj: Any, /, *, dtype: DTypeLike | None = None, device: Device | None = None, copy: bool | None = None
) -> Tensor:
    """`gf.tensor`, but a tensor of that dtype and device is not copied, unless `copy` is True."""
    is_right = (
        isinstance(obj, Tensor)
        and device in (None, obj.device)
        and (dtype is None or checks.dtype("dtype", dtype, DTYPES) == obj.dtype)
    )
    if is_right and not copy:
        return obj  # type: ignore[no-any-return]
    if copy is False:
        raise ArgumentError("copy must not be False for anything but a tensor of that dtype on that device")
    return tensor(obj, dtype, device=device)


def astype(x: Operand, dtype: DTypeLike, /, *, copy: bool = True, device: Device | None = None) -> Tensor:
    """x in another dtype. Floats become integers by truncation."""
    moved = asarray(x, device=device)
    is_right = checks.dtype("dtype", dtype, DTYPES) == moved.dtype
    return moved if is_right and (not copy or moved is not x) else moved.astype(dtype)


def from_dlpack(x: Any, /, *, device: Device | None = None, copy: bool | None = None) -> Tensor:
    """A tensor from another library's array, which must be readable on the host."""
    if isinstance(x, Tensor):
        return asarray(x, device=device, copy=copy)
    if not hasattr(x, "__dlpack__"):
        raise ArgumentTypeError(f"x must be an array with __dlpack__, got {type(x).__name__}")
    if copy is False:
        raise BufferError("copy must not be False: the values have to be copied to the device")
    return tensor(np.from_dlpack(x), device=device)


def full(shape: Shape, fill_value: Any, dtype: DTypeLike | None = None, *, device: Device | None = None) -> Tensor:
    """A tensor with one value everywhere."""
    sizes = checks.shape("shape", shape)
    if tensors_device(fill_value):
        return tensor(broadcast_to(asarray(fill_value), sizes), dtype, device=device)
    value = checks.array("fill_value", fill_value)
    checks.same_shape("fill_value, when it is broadcast,", broadcast_shape(value.shape, sizes), sizes)
    result = zeros(sizes, natural_dtype(value) if dtype is None else dtype, device=device)
    values = convert("fill_value", value, result.dtype)
    if values.size == 1 and result.size >= _WORTH_A_DISPATCH:
        # Not in the open recorder: as with an upload, the values are there at once and no replay gives them again.
        submitted(result.device, "fill", lambda own: record_elementwise(own, "fill", "a", [values.item()], result))
    else:
        result.write(np.broadcast_to(values, sizes))
    return result


def ones(shape: Shape, dtype: DTypeLike | None = None, *, device: Device | None = None) -> Tensor:
    """A tensor of ones."""
    return full(shape, 1.0, dtype, device=device)


def empty(shape: Shape, dtype: DTypeLike | None = None, *, device: Device | None = None) -> Tensor:
    """A tensor whose values are yet to be written."""
    return zeros(shape, dtype, device=device)


def full_like(
    x: Operand, /, fill_value: Any, *, dtype: DTypeLike | None = None, device: Device | None = None
) -> Tensor:
    """`full`, with the shape, dtype and device of x."""
    x = asarray(x)
    return full(x.shape, fill_value, x.dtype if dtype is None else dtype, device=device or x.device)


def ones_like(x: Operand, /, *, dtype: DTypeLike | None = None, device: Device | None = None) -> Tensor:
    """`ones`, with the shape, dtype and device of x."""
    return full_like(x, 1, dtype=dtype, device=device)


def zeros_like(x: Operand, /, *, dtype: DTypeLike | None = None, device: Device | None = None) -> Tensor:
    """`zeros`, with the shape, dtype and device of x."""
    x = asarray(x)
    return zeros(x.shape, x.dtype if dtype is None else dtype, device=device or x.device)


def empty_like(x: Operand, /, *, dtype: DTypeLike | None = None, device: Device | None = None) -> Tensor:
    """`empty`, with the shape, dtype and device of x."""
    return zeros_like(x, dtype=dtype, device=device)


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


def linspace(
    start: float,
    stop: float,
    /,
    num: int,
    *,
    dtype: DTypeLike | None = None,
    device: Device | None = None,
    endpoint: bool = True,
) -> Tensor:
    """`num` evenly spaced values from `start` to `stop`."""
    values = np.linspace(
        checks.real("start", start), checks.real("stop", stop), checks.integer("num", num, 0), endpoint
    )
    return tensor(values, dtype, device=device)


def eye(
    n_rows: int,
    n_cols: int | None = None,
    /,
    *,
    k: int = 0,
    dtype: DTypeLike | None = None,
    device: Device | None = None,
) -> Tensor:
    """A matrix with ones on the k-th diagonal, which is above the main one for a positive k."""
    rows, columns = checks.shape("the shape", (n_rows, n_rows if n_cols is None else n_cols))
    return tensor(np.eye(rows, columns, checks.integer("k", k, -(2**63)), np.uint8), dtype or "f32", device=device)


def meshgrid(*arrays: ArrayLike, indexing: str = "xy") -> tuple[Tensor, ...]:
    """The coordinates of a grid, from those along each of its axes. "xy" swaps the first two axes, and "ij" does not."""
    vectors = [asarray(each).reshape(-1) for each in arrays]
    axes = list(range(len(vectors)))
    if checks.choice("indexing", indexing, ("xy", "ij")) == "xy":
        axes[:2] = axes[:2][::-1]
    shape = tuple(vectors[axis].size for axis in axes)
    lines = (
        vector.reshape(vector.size, *[1] * (len(axes) - 1 - axis)) for vector, axis in zip(vectors, axes, strict=True)
    )
    return tuple(broadcast_to(line, shape).astype(line.dtype) for line in lines)


def _triangle(x: Tensor, k: int, comparison: str) -> Tensor:
    if x.ndim < 2:
        raise ArgumentError(f"x must have at least two axes, got shape {x.shape}")
    rows, columns = x.shape[-2:]
    diagonal = min(columns, max(-rows, checks.integer("k", k, -(2**63))))
    places = [arange(rows, device=x.device)[:, None], arange(columns, device=x.device)]
    is_kept = compute("triangle", f"b - a {comparison} c", [*places, diagonal], "bool", "i32")
    return where(is_kept, x, zeros((), x.dtype, device=x.device))


@tensor_op
def tril(x: Operand, /, *, k: int = 0) -> Tensor:
    """The matrices on the last two axes, with zeros above their k-th diagonals."""
    return _triangle(operand("x", x), k, "<=")


@tensor_op
def triu(x: Operand, /, *, k: int = 0) -> Tensor:
    """The matrices on the last two axes, with zeros below their k-th diagonals."""
    return _triangle(operand("x", x), k, ">=")
