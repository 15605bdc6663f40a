"""How a shader sees a binding: its layout, and the range of a buffer that it covers."""

from typing import NamedTuple

from gpuffn.errors import ArgumentError
from gpuffn.formats.format import RUN, Format
from gpuffn.runtime.commands import Range
from gpuffn.runtime.storage import ALIGNMENT
from gpuffn.runtime.tensor import Tensor


class BindingLayout(NamedTuple):
    """All that a shader's text depends on for one binding. Templates see it under the binding's name."""

    kind: str
    dtype: str
    writes: bool = False
    quads: bool = False
    format: Format | None = None
    atomic: bool = False

    @property
    def params(self) -> tuple[str, ...]:
        return _PARAMS[self.kind]

    @property
    def scale_size(self) -> int:
        return self.format.scale_size if self.format else RUN


_PARAMS = {
    "tensor": ("start",),
    "packed": ("rows", "columns", "start", "stride", "blocks"),
    "strided": ("rows", "columns", "start", "stride", "column_stride"),
}


def tensor_range(name: str, tensor: Tensor, granule: int) -> tuple[Range, int]:
    """The aligned range of the buffer that holds `tensor`, and the index of its first element in that range."""
    itemsize = tensor.itemsize
    device = tensor.device
    lead = tensor.start * itemsize % ALIGNMENT
    granules = -(-(lead + tensor.size * itemsize) // granule)
    size = max(1, granules) * granule
    if size > device.span_bytes + ALIGNMENT:
        raise ArgumentError(f"{name} must fit a binding of {device.span_bytes:,} bytes, got {tensor.nbytes:,}")
    memory = tensor.memory
    return Range(memory.storage, tensor.start * itemsize - lead, size, memory.ref), lead // itemsize
