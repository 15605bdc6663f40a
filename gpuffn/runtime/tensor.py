"""Dense arrays on a device."""

import functools
import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from gpuffn import checks
from gpuffn.checks import Array
from gpuffn.data_types import BY_NAME
from gpuffn.errors import ArgumentError, ArgumentTypeError, NumericalError
from gpuffn.runtime.current import open_recorder
from gpuffn.runtime.device import Device, resolve_device
from gpuffn.runtime.memory import QUEUED, Memory, clock
from gpuffn.runtime.operators import Operators, ops
from gpuffn.runtime.readback import Readback

DTYPES: dict[str, np.dtype[Any]] = {
    "f32": np.dtype("<f4"),
    "f16": np.dtype("<f2"),
    "u32": np.dtype("<u4"),
    "i32": np.dtype("<i4"),
    "bf16": np.dtype("<u2"),
    "bool": np.dtype("<u4"),
}
"""How each dtype is stored. WGSL has no bytes, so a bool is a word of 0 or 1."""
FLOATS = ("f32", "f16", "bf16")


def host_dtype(dtype: str) -> np.dtype[Any]:
    """The NumPy dtype that reads the stored bytes as their values."""
    if dtype != "bf16":
        return DTYPES[dtype]
    import ml_dtypes  # It takes longer to import than all of gpuffn.

    brain_float: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return brain_float


@functools.lru_cache(1024)
def contiguous_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@functools.lru_cache(1024)
def _are_consecutive(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    return all(size == 1 or a == b for size, a, b in zip(shape, strides, contiguous_strides(shape), strict=True))


class Tensor(Operators):
    """An array on a device, with NumPy's operators, indexing and broadcasting. Make one with `tensor` or `zeros`.

    Slices and transposes are views of the same memory, which is freed with its last reference.
    """

    __slots__ = ("__weakref__", "dtype", "memory", "own_strides", "shape", "size", "start")

    def __init__(
        self, memory: Memory, shape: tuple[int, ...], dtype: str, start: int = 0, strides: tuple[int, ...] | None = None
    ) -> None:
        self.memory = memory
        self.shape = shape
        self.dtype = BY_NAME[dtype]
        self.start = start
        self.size = math.prod(shape)
        self.own_strides = strides
        """The strides, or None where the elements are consecutive."""

    def __repr__(self) -> str:
        return f"Tensor(shape={self.shape}, dtype={self.dtype!r})"

    @property
    def device(self) -> Device:
        """The `Device` that holds it."""
        return self.memory.device

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        """The size of its elements together, in bytes."""
        return self.size * self.itemsize

    @property
    def owns_its_words(self) -> bool:
        """A view of f16 may share its first or last 4 bytes with other values, and WebGPU copies no less."""
        first = self.start * self.itemsize
        return (
            self.is_contiguous
            and first % 4 == 0
            and (self.nbytes % 4 == 0 or first + self.nbytes == self.memory.nbytes)
        )

    @property
    def buffer(self) -> Any:
        """The `GPUBuffer`, for bind groups of your own. It may be larger than the tensor."""
        if self.start or self.own_strides:
            raise ArgumentError(
                f"A tensor must lie in order at the start of its buffer, got a view from element {self.start}"
            )
        with self.device.lock:
            self.device.queue.expose(self.memory.storage)
        return self.memory.storage.buffer

    @property
    def is_float(self) -> bool:
        return self.dtype.is_float

    @property
    def is_contiguous(self) -> bool:
        return self.own_strides is None

    @property
    def strides(self) -> tuple[int, ...]:
        """The distance between neighbours along each axis, in elements."""
        return self.own_strides or contiguous_strides(self.shape)

    def restrided(self, shape: tuple[int, ...], strides: tuple[int, ...], offset: int = 0) -> "Tensor":
        view = Tensor(self.memory, shape, self.dtype, self.start + offset)
        if not view.size:
            view.start = 0
        elif not _are_consecutive(shape, strides):
            view.own_strides = strides
        return view

    def span(self, start: int, *shape: int) -> "Tensor":
        """A view of consecutive elements, which is how kernels bind a part of a tensor."""
        view = Tensor(self.memory, shape, self.dtype, self.start + start)
        if start < 0 or start + view.size > self.size or self.own_strides:
            raise ArgumentError(
                f"a span must lie within {self.size} consecutive elements, got {view.size} from {start}"
            )
        return view

    def whole(self) -> "Tensor":
        """A flat view of all of its memory."""
        return Tensor(self.memory, (self.memory.nbytes // self.itemsize,), self.dtype)

    def require_values(self) -> None:
        if status := self.memory.awaited():
            status.require_submitted("This tensor")

    def write(self, array: ArrayLike) -> None:
        """Replace the values, after the work that has been submitted and before any that has not.

        Writing another tensor's values is an op like any other: it joins the open recorder, and has a gradient.
        """
        if tensors_device(array) is self.device:
            source = ops.asarray(array)
            checks.same_shape("array", source.shape, self.shape)
            ops.assign(self, source)
            return
        self.require_values()
        if self.owns_its_words:
            self.device.upload(self.memory.storage, self.start * self.itemsize, self.bytes_for(array))
            ops.track_upload(self)
        else:
            ops.write_view(self, array)
        self.memory.written_at = next(clock)
        if self.memory.overflow is not None and self.nbytes == self.memory.nbytes:
            self.memory.overflow.write(0)

    def bytes_for(self, array: ArrayLike) -> Array:
        """`array` as this tensor would store it, padded to whole words."""
        values = convert("array", array, self.dtype)
        checks.same_shape("array", values.shape, self.shape)
        data = values.reshape(-1).view(np.uint8)
        return np.pad(data, (0, 2)) if len(data) % 4 else data

    def start_read(self) -> Readback:
        self.require_values()
        if self.own_strides:
            packed: Tensor = ops.gather_view(self)
            return packed.start_read()
        words, lead = divmod(self.start * self.itemsize, 4)
        nbytes = lead + self.nbytes
        return Readback(self.device, nbytes).start(self.memory.storage, 4 * words, nbytes)

    def from_bytes(self, data: memoryview) -> Array:
        lead = 0 if self.own_strides else self.start * self.itemsize % 4
        values = np.frombuffer(data, host_dtype(self.dtype), self.size, lead).reshape(self.shape)
        return values.astype(bool) if self.dtype == "bool" else values

    def numpy(self) -> Array:
        """Wait for the values and copy them to the host."""
        readback = self.start_read()
        if self.memory.overflow is not None:
            _require_no_overflow(self.memory.overflow.numpy())
        return self.from_bytes(readback.result())

    async def numpy_async(self) -> Array:
        """`numpy`, for `await`."""
        readback = self.start_read()
        if self.memory.overflow is not None:
            _require_no_overflow(await self.memory.overflow.numpy_async())
        return self.from_bytes(await readback.result_async())

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ArgumentError("copy must not be False: a tensor's values are on its device")
        return np.asarray(self.numpy(), dtype)

    def item(self) -> Any:
        """Wait for a tensor's one value, and return it as a Python number."""
        if self.size != 1:
            raise ArgumentError(
                f"a tensor must have one element to be a number or a truth value, got shape {self.shape}"
            )
        return self.numpy().item()

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    def __index__(self) -> int:
        if self.is_float or self.shape:
            raise ArgumentTypeError(f"only an integer tensor of shape () is an index, got {self}")
        if recorder := open_recorder():
            recorder.sized_by_values = "a tensor in place of a Python integer"
        return int(self.item())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)

    def tolist(self) -> Any:
        """Wait for the values, and return them as nested lists of Python numbers."""
        return self.numpy().tolist()

    def __bool__(self) -> bool:
        return bool(self.item())

    def __dlpack_device__(self) -> tuple[int, int]:
        return 1, 0  # the CPU

    def __dlpack__(self, *, copy: bool | None = None, **options: Any) -> Any:
        """A copy on the host."""
        if copy is False:
            raise BufferError("copy must not be False: a tensor's values are on its device")
        return self.numpy().__dlpack__(**{name: value for name, value in options.items() if value is not None})


def _require_no_overflow(flag: Array) -> None:
    if flag:
        raise NumericalError(
            "This tensor comes from an integer sum or product that does not fit in 32 bits. "
            'Take that in floats, as in `gf.sum(x, dtype="f32")`.'
        )


def convert(name: str, array: object, dtype: str) -> Array:
    """`array` as contiguous values of `dtype`. Integers are never wrapped or truncated."""
    values = checks.array(name, array)
    target = host_dtype(dtype)
    if dtype == "bool":
        values = values.astype(bool)
    if dtype not in FLOATS and values.dtype != target and values.size:
        bounds = np.iinfo(target)
        if values.dtype.kind not in "iub" and not np.array_equal(values, np.trunc(values)):
            raise ArgumentTypeError(f"{name} must hold integers for {dtype}, got fractions of {values.dtype}")
        low = values.min().item()
        high = values.max().item()
        if low < bounds.min or high > bounds.max:
            raise ArgumentError(f"{name} must be from {bounds.min} to {bounds.max} for {dtype}, got {low} to {high}")
    return np.asarray(values, target, order="C")


def natural_dtype(values: Array) -> str:
    if narrow := {"float16": "f16", "bfloat16": "bf16"}.get(values.dtype.name):
        return narrow
    return {"i": "i32", "u": "u32", "b": "bool"}.get(values.dtype.kind, "f32")


def zeros(shape: int | tuple[int, ...], dtype: DTypeLike | None = None, *, device: Device | None = None) -> Tensor:
    """A tensor of zeros, in f32 by default."""
    return _new_tensor(shape, "f32" if dtype is None else dtype, device, is_zeroed=True)


def _new_tensor(shape: int | tuple[int, ...], dtype: DTypeLike, device: Device | None, is_zeroed: bool) -> Tensor:
    """A tensor whose first values come from the host."""
    sizes = checks.shape("shape", shape)
    dtype = checks.dtype("dtype", dtype, DTYPES)
    device = resolve_device(device)
    nbytes = math.prod(sizes) * DTYPES[dtype].itemsize
    if is_zeroed:
        memory = Memory(device, device.allocate(nbytes), nbytes)
    else:
        memory = Memory(device, device.take(nbytes), nbytes, QUEUED)
    if recorder := open_recorder():
        memory.born_in = recorder.status
    return Tensor(memory, sizes, dtype)


def tensors_device(value: object) -> Device | None:
    """The device of a tensor, or of the first tensor in nested lists."""
    if isinstance(value, Tensor):
        return value.memory.device
    if not isinstance(value, list | tuple):
        return None
    if not any(issubclass(kind, Tensor | list | tuple) for kind in set(map(type, value))):
        return None
    return next(filter(None, map(tensors_device, value)), None)


def tensor(array: ArrayLike, dtype: DTypeLike | None = None, *, device: Device | None = None) -> Tensor:
    """Copy `array` to a device. With no `dtype`, 64 bits become 32, as do narrower integers."""
    own = tensors_device(array)
    if own and device in (None, own):
        copy: Tensor = ops.from_tensors(array, dtype, own)
        return copy
    values = checks.array("array", array)
    result = _new_tensor(values.shape, natural_dtype(values) if dtype is None else dtype, device, is_zeroed=False)
    result.write(values)
    return result


def as_tensor(name: str, value: object, device: Device, *dtypes: str) -> Tensor:
    """An operand that is only read: a tensor of one of `dtypes` on `device`, or an array, which is uploaded."""
    if isinstance(value, Tensor):
        require_tensor(name, value, device, *dtypes, views=True)
        return value if value.is_contiguous else open_recorder().contiguous(value)
    if tensors_device(value):
        joined = tensor(value, device=device)  # type: ignore[arg-type]
        return joined if joined.dtype in dtypes else joined.astype(dtypes[0])
    values = checks.array(name, value)
    natural = natural_dtype(values)
    dtype = natural if natural in dtypes else dtypes[0]
    return tensor(convert(name, values, dtype), dtype, device=device)


def require_tensor(name: str, value: object, device: Device, *dtypes: str, views: bool = False) -> Tensor:
    if not isinstance(value, Tensor):
        raise ArgumentTypeError(f"{name} must be a Tensor, got {type(value).__name__}")
    require_device(name, value.device, device)
    if dtypes and value.dtype not in dtypes:
        raise ArgumentTypeError(f"{name} must be a tensor of {' or '.join(dtypes)}, got one of {value.dtype}")
    if not (views or value.is_contiguous):
        raise ArgumentError(f"{name} must have consecutive elements, got a view with the strides {value.strides}")
    return value


def require_device(name: str, got: Device, needed: Device) -> None:
    if got is not needed:
        raise ArgumentError(f"{name} must be on the device of this call, {needed}, got another device, {got}")
