"""The weights of a product: a matrix that stays packed on a device, or a tensor that is read as one."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from numpy.typing import ArrayLike

from gpuffn.checks import Array
from gpuffn.errors import ArgumentError
from gpuffn.formats import convert
from gpuffn.formats.format import Format
from gpuffn.formats.table import get_format
from gpuffn.runtime.device import Device, resolve_device
from gpuffn.runtime.memory import Memory
from gpuffn.runtime.packed_rows import PackedRows as PackedRows
from gpuffn.runtime.repacking import Repacker
from gpuffn.runtime.tensor import Tensor, as_tensor, require_device

LEAST_DEVICE_BYTES = 256 << 10
_SLICE_BYTES = 4 << 20  # Dawn makes a new staging buffer for each write that is larger


@dataclass(frozen=True)
class Strided:
    """A tensor of floats read as a matrix. Trained weights and transposes need no packing."""

    tensor: Tensor
    shape: tuple[int, int]
    transposed: bool = False
    stride: int = 0
    """Elements between the tensor's own rows; 0 where they follow one another."""
    dtype = "f32"
    """A schedule is chosen as for this dtype, whatever the tensor's own is."""

    @property
    def strides(self) -> tuple[int, int]:
        rows, columns = self.shape
        if self.transposed:
            return 1, self.stride or rows
        return self.stride or columns, 1

    @property
    def in_quads(self) -> bool:
        """Whether its rows are whole, aligned groups of four values."""
        return not self.transposed and not any(each % 4 for each in (self.tensor.start, self.shape[1], self.strides[0]))

    @property
    def boundaries(self) -> range:
        rows, columns = self.shape
        row_stride, column_stride = self.strides
        room = self.tensor.device.span_bytes // 4 - (columns - 1) * column_stride
        return range(0, rows, max(1, room // row_stride))

    def rows(self, start: int, stop: int) -> "Strided":
        row_stride, column_stride = self.strides
        extent = (stop - start - 1) * row_stride + (self.shape[1] - 1) * column_stride + 1
        view = self.tensor.span(start * row_stride, extent)
        return Strided(view, (stop - start, self.shape[1]), self.transposed, max(self.strides))

    def columns(self, start: int, stop: int) -> "Strided":
        return self.T.rows(start, stop).T

    @property
    def T(self) -> "Strided":
        return Strided(self.tensor, (self.shape[1], self.shape[0]), not self.transposed, max(self.strides))

    @staticmethod
    def of(tensor: Tensor) -> "Strided":
        """A tensor as a matrix whose rows are all of its leading axes."""
        return Strided(tensor, (tensor.size // tensor.shape[-1], tensor.shape[-1]))


def rows_in_a_binding(device: Device, format: Format, columns: int) -> int:
    return (device.span_bytes - format.grid_bytes) // format.packed_row_bytes(columns)


def repacks_on_device(device: Device, nbytes: int) -> bool:
    """A software adapter is slower at it than NumPy is, and a small weight does not repay a dispatch."""
    return device.capabilities.family != "software" and nbytes >= LEAST_DEVICE_BYTES


class WeightBuffer:
    """A matrix of shape (out, in), packed as its dtype is. Make one with `weight` or `weight_from_blocks`."""

    def __init__(
        self, device: Device, format: Format, shape: tuple[int, int], staging: tuple[Memory, ...] | None = None
    ) -> None:
        """With `staging`, even an empty one, it lies in the host's memory. kernels/staging.py uses those buffers."""
        self.device = device
        self.format = format
        self.shape = shape
        self.on_host = staging is not None
        self.staging = staging or ()
        self._row_bytes = format.packed_row_bytes(shape[1])
        self._part_rows = rows_in_a_binding(device, format, shape[1])
        if self._part_rows < 1:
            raise ArgumentError(
                f"a weight's row must fit a binding of {device.span_bytes:,} bytes, got {self._row_bytes:,}"
            )
        self.boundaries = range(0, shape[0], self._part_rows)
        """The first row of each part. A part is a buffer that fits one binding."""
        sizes = [min(self._part_rows, shape[0] - start) * self._row_bytes for start in self.boundaries]
        allocate = device.allocate_on_host if self.on_host else device.allocate
        self.parts = [Memory(device, allocate(format.grid_bytes + size), size) for size in sizes]
        for part in self.parts:
            if format.grid:
                device.upload(part.storage, 0, format.grid.packed())

    def __repr__(self) -> str:
        return f"WeightBuffer(shape={self.shape}, dtype={self.dtype!r})"

    @property
    def dtype(self) -> str:
        """How it is packed, such as "q4_k"."""
        return self.format.name

    @property
    def nbytes(self) -> int:
        """Its size on the device."""
        return self.shape[0] * self._row_bytes

    def rows(self, start: int, stop: int) -> PackedRows:
        part, first = divmod(start, self._part_rows)
        return PackedRows(self.device, self.format, self.parts[part], first, stop - start, self.shape[1], self.staging)

    def retire(self) -> None:
        """Make the graphs that use it refuse to run."""
        for part in self.parts:
            part.retire()

    def fill(self, read: Callable[[int, int], Array], rows: int, first: int = 0) -> Iterator[int]:
        """Upload `rows` rows from row `first`, and yield the count of each slice. `read` gives them as ggml's bytes."""
        columns = self.shape[1]
        if repacks_on_device(self.device, rows * self._row_bytes):
            upload = Repacker().upload
            slices = convert.map_slices(read, rows, self._row_bytes, min(_SLICE_BYTES, self.device.span_bytes // 2))
        else:
            upload = self._upload_packed
            slices = convert.map_slices(lambda *ends: self.format.repack(read(*ends), columns), rows, columns)
        for data in slices:
            while len(data):
                count = min(len(data), self._part_rows - first % self._part_rows)
                upload(data[:count], self.rows(first, first + count))
                data = data[count:]
                first += count
                yield count

    def _upload_packed(self, rows: Array, target: PackedRows) -> None:
        offset = self.format.grid_bytes + target.first * self._row_bytes
        self.device.upload(target.memory.storage, offset, rows.reshape(-1))


Matrix = WeightBuffer | Strided


def _filled(device: Device | None, format: Format, shape: tuple[int, int], read: Callable[..., Array]) -> WeightBuffer:
    result = WeightBuffer(resolve_device(device), format, shape)
    for _ in result.fill(read, shape[0]):
        pass
    return result


def weight(array: ArrayLike, dtype: str | None = None, *, device: Device | None = None) -> WeightBuffer:
    """Floats of shape [out, in], quantized to `dtype`. With no `dtype`, 16-bit floats stay so and others become f32."""
    values = convert.matrix("array", array)
    if dtype is None:
        dtype = {"float16": "f16", "bfloat16": "bf16"}.get(values.dtype.name, "f32")
    target = convert.encoder(dtype)
    return _filled(device, target, values.shape, lambda start, stop: convert.encode_rows(values[start:stop], target))


def weight_from_blocks(
    data: ArrayLike | bytes, dtype: str, shape: tuple[int, int], *, device: Device | None = None
) -> WeightBuffer:
    """ggml's bytes for a matrix of the logical `shape`, (out, in). No value changes."""
    source = get_format(dtype)
    rows, columns = convert.block_rows("data", data, source, shape)
    return _filled(device, source, (len(rows), columns), lambda start, stop: rows[start:stop])


def as_matrix(name: str, value: object, device: Device) -> Matrix:
    """A weight operand: a `WeightBuffer`, an f32 tensor, or an array, which is uploaded."""
    if isinstance(value, WeightBuffer):
        require_device(name, value.device, device)
        return value
    if isinstance(value, Tensor):
        value = as_tensor(name, value, device, "f32")
        if value.ndim != 2 or not value.size:
            raise ArgumentError(f"{name} must be a matrix of shape [out, in] that is not empty, got {value.shape}")
        return Strided.of(value)
    return weight(convert.matrix(name, value), device=device)
