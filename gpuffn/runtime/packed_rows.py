"""The part of a packed weight that one dispatch can bind."""

from typing import NamedTuple

from gpuffn.formats.format import Format
from gpuffn.runtime.device import Device
from gpuffn.runtime.memory import Memory


class PackedRows(NamedTuple):
    """Consecutive rows of a weight, within one binding."""

    device: Device
    format: Format
    memory: Memory
    first: int
    rows: int
    columns: int
    staging: tuple[Memory, ...] = ()
    """For rows in the host's memory, the buffers on the GPU into which they may be copied."""

    @property
    def nbytes(self) -> int:
        return self.rows * self.format.packed_row_bytes(self.columns)
