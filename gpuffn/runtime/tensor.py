"""Dense arrays on a device."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from gpuffn import checks
from gpuffn.checks import Array
from gpuffn.errors import ArgumentError, ArgumentTypeError
from gpuffn.runtime.device import Device, resolve_device
from gpuffn.runtime.memory import Memory
from gpuffn.runtime.readback import Readback

DTYPES: dict[str, np.dtype[Any]] = {
    "f32": np.dtype("<f4"),
    "f16": np.dtype("<f2"),
    "u32": np.dtype("<u4"),
    "i32": np.dtype("<i4"),
}


class Tensor:
    """A row-major array on a device. Make one with `tensor` or `zeros`; its memory goes with its last reference."""

    __slots__ = ("__weakref__", "dtype", "memory", "shape", "size", "start")

    def __init__(self, memory: Memory, shape: tuple[int, ...], dtype: str, start: int = 0) -> None:
        self.memory, self.shape, self.dtype, self.start = memory, shape, dtype, start
        self.size = math.prod(shape)

    def __repr__(self) -> str:
        return f"Tensor(shape={self.shape}, dtype={self.dtype!r})"

    @property
    def device(self) -> Device:
        return self.memory.device

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def itemsize(self) -> int:
        return DTYPES[self.dtype].itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    @property
    def owns_its_words(self) -> bool:
        """A view of f16 may share its first or last 4 bytes with other values, and WebGPU copies no less."""
        first = self.start * self.itemsize
        return first % 4 == 0 and (self.nbytes % 4 == 0 or first + self.nbytes == self.memory.nbytes)

    @property
    def buffer(self) -> Any:
        """The `GPUBuffer`, for bind groups of your own. It may be larger than the tensor."""
        if self.start:
            raise ArgumentError(f"A tensor must start where its buffer does, got a view from element {self.start}")
        self.memory.withhold()
        return self.memory.storage.buffer

    def reshape(self, *shape: int | tuple[int, ...]) -> "Tensor":
        """The same memory under another shape. One size may be -1."""
        try:
            sizes = np.broadcast_to(0, self.shape).reshape(*shape).shape  # type: ignore[arg-type]
        except (TypeError, ValueError) as error:
            raise ArgumentError(f"shape must have the {self.size} elements of {self.shape}, got {shape}") from error
        return self.span(0, *sizes)

    def span(self, start: int, *shape: int) -> "Tensor":
        """A view of consecutive elements, which is how ops bind a part of a tensor."""
        view = Tensor(self.memory, shape, self.dtype, self.start + start)
        if start < 0 or start + view.size > self.size:
            raise ArgumentError(f"a span must lie within {self.size} elements, got {view.size} from {start}")
        return view

    def require_values(self) -> None:
        if status := self.memory.awaited():
            status.require_submitted("This tensor")

    def write(self, array: ArrayLike) -> None:
        """Replace the values, after the work that has been submitted and before any that has not."""
        self.require_values()
        if self.owns_its_words:
            self.device.upload(self.memory.storage, self.start * self.itemsize, self.bytes_for(array))
        else:
            from gpuffn.runtime.recorder import CommandRecorder  # which imports this module

            with CommandRecorder(self.device, "write") as recorder:
                recorder.write(self, array)

    def bytes_for(self, array: ArrayLike) -> Array:
        """`array` as this tensor would store it, padded to whole words."""
        values = convert("array", array, self.dtype)
        checks.same_shape("array", values.shape, self.shape)
        data = values.reshape(-1).view(np.uint8)
        return np.pad(data, (0, 2)) if len(data) % 4 else data

    def start_read(self) -> Readback:
        self.require_values()
        words, lead = divmod(self.start * self.itemsize, 4)
        return Readback(self.device, lead + self.nbytes).start(self.memory.storage, 4 * words, lead + self.nbytes)

    def from_bytes(self, data: memoryview) -> Array:
        return np.frombuffer(data, DTYPES[self.dtype], self.size, self.start * self.itemsize % 4).reshape(self.shape)

    def numpy(self) -> Array:
        """Wait for the values and copy them to the host."""
        return self.from_bytes(self.start_read().result())

    async def numpy_async(self) -> Array:
        return self.from_bytes(await self.start_read().result_async())

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ArgumentError("copy must not be False: a tensor's values are on its device")
        return np.asarray(self.numpy(), dtype)


def convert(name: str, array: object, dtype: str) -> Array:
    """`array` as contiguous values of `dtype`. Integers are never wrapped or truncated."""
    values, target = checks.array(name, array), DTYPES[dtype]
    if target.kind != "f" and values.dtype != target and values.size:
        bounds = np.iinfo(target)
        if values.dtype.kind not in "iub" and not np.array_equal(values, np.trunc(values)):
            raise ArgumentTypeError(f"{name} must hold integers for {dtype}, got fractions of {values.dtype}")
        low, high = values.min().item(), values.max().item()
        if low < bounds.min or high > bounds.max:
            raise ArgumentError(f"{name} must be from {bounds.min} to {bounds.max} for {dtype}, got {low} to {high}")
    return np.asarray(values, target, order="C")


def _natural_dtype(values: Array) -> str:
    if values.dtype == np.float16:
        return "f16"
    return {"i": "i32", "u": "u32", "b": "u32"}.get(values.dtype.kind, "f32")


def zeros(shape: int | tuple[int, ...], dtype: str = "f32", *, device: Device | None = None) -> Tensor:
    sizes, itemsize = checks.shape("shape", shape), DTYPES[checks.choice("dtype", dtype, DTYPES)].itemsize
    device = resolve_device(device)
    nbytes = math.prod(sizes) * itemsize
    return Tensor(Memory(device, device.allocate(nbytes), nbytes), sizes, dtype)


def tensor(array: ArrayLike, dtype: str | None = None, *, device: Device | None = None) -> Tensor:
    """Copy `array` to a device. With no `dtype`, float16 stays f16, other floats become f32, and integers 32 bits."""
    if device is None and isinstance(array, Tensor):
        device = array.device
    values = checks.array("array", array)
    result = zeros(values.shape, _natural_dtype(values) if dtype is None else dtype, device=device)
    result.write(values)
    return result


def as_tensor(name: str, value: object, device: Device, *dtypes: str) -> Tensor:
    """An operand that is only read: a tensor of one of `dtypes` on `device`, or an array, which is uploaded."""
    if isinstance(value, Tensor):
        return require_tensor(name, value, device, *dtypes)
    values = checks.array(name, value)
    dtype = natural if (natural := _natural_dtype(values)) in dtypes else dtypes[0]
    return tensor(convert(name, values, dtype), dtype, device=device)


def require_tensor(name: str, value: object, device: Device, *dtypes: str) -> Tensor:
    if not isinstance(value, Tensor):
        raise ArgumentTypeError(f"{name} must be a Tensor, got {type(value).__name__}")
    require_device(name, value.device, device)
    if dtypes and value.dtype not in dtypes:
        raise ArgumentTypeError(f"{name} must be a tensor of {' or '.join(dtypes)}, got one of {value.dtype}")
    return value


def require_device(name: str, got: Device, needed: Device) -> None:
    if got is not needed:
        raise ArgumentError(f"{name} must be on the device of this call, {needed}, got another device, {got}")
