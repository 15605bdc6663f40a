"""What a weight dtype is: ggml's block on one side, the GPU's planes on the other.

A row is read in *runs* of 32 weights, each 8 *quads* of 4. On the GPU a row holds one plane after another, and a
plane holds one field of every run (or block) of the row, so that neighbouring lanes load neighbouring bytes.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from gpuffn.checks import Array
from gpuffn.formats.grids import Grid
from gpuffn.formats.unpack import Quants

RUN = 32


@dataclass(frozen=True)
class Bytes:
    """A plane that copies `count` bytes of each ggml block, from `start`."""

    name: str
    start: int
    count: int

    @property
    def size(self) -> int:
        return 1 << (self.count - 1).bit_length()


@dataclass(frozen=True)
class RunBytes(Bytes):
    """A plane that copies `count` bytes for each run. In the ggml block they follow one another from `start`."""


@dataclass(frozen=True)
class Bits:
    """A plane with bits [shift, shift + width) of a run's 32 quants, in `width` words.

    Quad q lies in word q % width, one quant a byte, at bit q // width * width of that byte.
    """

    name: str
    shift: int
    width: int

    @property
    def size(self) -> int:
        return 4 * self.width


@dataclass(frozen=True, eq=False)
class Format:
    name: str
    ggml_type: int
    block_size: int
    fields: np.dtype[Any]
    """One ggml block."""
    planes: tuple[Bytes | Bits, ...]
    """Widest first, which keeps every plane aligned."""
    decode: Callable[[Array], Array]
    """Blocks [n] to float32 [n, block_size]."""
    quants: Quants | None = None
    """`Bits` planes are cut from these."""
    encode: Callable[[Array], Array] | None = None
    """float32 [n, block_size] to blocks [n]."""
    scale_size: int = RUN
    """The weights that share a scale: a run, or half of one."""
    zero: int = 0
    """The byte of its WGSL decoder that stands for 0, in a dtype that has no offsets."""
    grid: Grid | None = None
    """The table that its quants index. On the GPU it lies before the rows, in each of a weight's buffers."""

    @property
    def grid_bytes(self) -> int:
        return self.grid.nbytes if self.grid else 0

    @property
    def bits(self) -> float:
        """For a weight."""
        return 8 * self.fields.itemsize / self.block_size

    @property
    def suits_int8(self) -> bool:
        """Its quants are integers, and a run has at most one offset."""
        return not self.is_float and (self.zero > 0 or self.scale_size == RUN)

    @property
    def is_float(self) -> bool:
        return self.block_size == 1

    @cached_property
    def runs_per_block(self) -> int:
        return max(1, self.block_size // RUN)

    def is_per_run(self, plane: Bytes | Bits) -> bool:
        return isinstance(plane, Bits | RunBytes) or self.runs_per_block == 1

    def copied_bytes(self, plane: Bytes) -> int:
        """Of each block."""
        return plane.count * (self.runs_per_block if isinstance(plane, RunBytes) else 1)

    @cached_property
    def plane_starts(self) -> tuple[int, ...]:
        """Bytes a block that precede each plane, and last the total."""
        sizes = [plane.size * (self.runs_per_block if self.is_per_run(plane) else 1) for plane in self.planes]
        return tuple(sum(sizes[:index]) for index in range(len(sizes) + 1))

    def row_bytes(self, columns: int) -> int:
        """The size of a row in ggml's layout."""
        return -(-columns // self.block_size) * self.fields.itemsize

    def packed_blocks(self, columns: int) -> int:
        return -(-columns // (self.runs_per_block * RUN))

    def packed_row_bytes(self, columns: int) -> int:
        """The size of a row on the GPU."""
        return -(-self.packed_blocks(columns) * self.plane_starts[-1] // 16) * 16

    def repack(self, rows: Array, columns: int) -> Array:
        """ggml's rows (uint8, contiguous) in the GPU's layout. No value changes."""
        count = len(rows)
        blocks = self.packed_blocks(columns)
        if self.is_float and columns % RUN:
            rows = np.pad(rows, ((0, 0), (0, -columns % RUN * self.fields.itemsize)))
        source = rows.reshape(count, blocks, -1)
        packed = np.zeros((count, self.packed_row_bytes(columns)), np.uint8)
        quants = self.quants(rows.reshape(-1).view(self.fields)) if self.quants else None
        for plane, start, stop in zip(self.planes, self.plane_starts, self.plane_starts[1:], strict=False):
            target = packed[:, start * blocks : stop * blocks].reshape(count, blocks, -1)
            if isinstance(plane, Bytes):
                size = self.copied_bytes(plane)
                item = f"V{size}"  # one wide item copies several times faster than its bytes
                target[..., :size].view(item)[...] = source[..., plane.start :][..., :size].view(item)
            else:
                assert quants is not None
                target.view("<u4")[...] = _cut_bits(quants, plane).T.reshape(count, blocks, -1)
        return packed


def _cut_bits(quants: Array, plane: Bits) -> Array:
    fields = (quants >> plane.shift) & (((1 << plane.width) - 1) * 0x01010101)
    words: Array = fields[:, : plane.width].copy()
    for quad in range(plane.width, 8, plane.width):
        words |= fields[:, quad : quad + plane.width] << quad
    return words.reshape(-1, quants.shape[-1])
