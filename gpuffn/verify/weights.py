"""Random packed weights whose values are known."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from gpuffn.checks import Array
from gpuffn.formats import convert
from gpuffn.formats.table import get_format
from gpuffn.runtime.device import Device
from gpuffn.runtime.tensor import Tensor
from gpuffn.runtime.weight import LEAST_DEVICE_BYTES, WeightBuffer
from gpuffn.verify.case import Case, require_close

_DISTINCT_ROWS = 251  # a prime, so that a kernel which mixes up rows gets wrong answers


@dataclass(frozen=True)
class RandomMatrix:
    """A few random rows, repeated. Every copy has its own memory, so no cache profits from that."""

    dtype: str
    shape: tuple[int, int]
    blocks: Array

    def read(self, start: int, stop: int) -> Array:
        return self.blocks[np.arange(start, stop) % len(self.blocks)]

    def upload(self, device: Device) -> WeightBuffer:
        weight = WeightBuffer(device, get_format(self.dtype), self.shape)
        for _ in weight.fill(self.read, self.shape[0]):
            pass
        return weight

    def _distinct_rows(self) -> Array:
        return convert.decode_rows(self.blocks, get_format(self.dtype), self.shape[1]).astype(np.float64)

    def values(self) -> Array:
        """The whole matrix in float64."""
        return self._distinct_rows()[np.arange(self.shape[0]) % len(self.blocks)]

    def product(self, x: Array) -> Array:
        """x · matrixᵀ in float64."""
        distinct = self._distinct_rows()
        products: Array = x @ distinct.T
        return products[..., np.arange(self.shape[0]) % len(distinct)]


def _set_units(dtype: str, blocks: Array, draw: Callable[[], Array]) -> None:
    """The floats by which each block's integers are multiplied."""
    if dtype == "mxfp4":
        blocks["e"] = 128 + np.rint(np.log2(np.abs(draw())))
    elif dtype == "iq1_m":
        nibbles = draw().astype(np.float16).view(np.uint16)[:, None] >> np.arange(0, 16, 4, dtype=np.uint16)
        blocks["scales"] = blocks["scales"] & 0xFFF | nibbles << 12
    for name in blocks.dtype.names or ():
        if blocks.dtype[name] == np.float16:
            blocks[name] = draw()


def random_matrix(dtype: str, rows: int, columns: int, rng: "np.random.Generator") -> RandomMatrix:
    """Values have a spread of 1/√columns, which keeps a product's of about 1."""
    format = get_format(dtype)
    count = min(rows, _DISTINCT_ROWS)
    if format.is_float:
        return RandomMatrix(
            dtype, (rows, columns), convert.quantize(rng.normal(0, columns**-0.5, (count, columns)), dtype)
        )
    data = rng.integers(0, 256, (count, format.row_bytes(columns)), np.uint8)
    blocks = data.reshape(-1).view(format.fields)
    _set_units(dtype, blocks, lambda: np.ones(len(blocks)))
    units = (columns * np.mean(format.decode(blocks) ** 2)) ** -0.5 * rng.choice([-1, 1], len(blocks))
    _set_units(dtype, blocks, lambda: units * rng.uniform(0.5, 1.5, len(blocks)))
    return RandomMatrix(dtype, (rows, columns), data)


def repacking(device: Device, dtype: str) -> Case:
    """The least weight that a GPU repacks itself, against the host's bytes."""
    format = get_format(dtype)
    columns = 768
    rows = LEAST_DEVICE_BYTES // format.packed_row_bytes(columns) + 1
    matrix = random_matrix(dtype, rows, columns, np.random.default_rng(0))
    weight = matrix.upload(device)
    parts = [weight.rows(*ends) for ends in pairwise([*weight.boundaries, rows])]
    row_words = format.packed_row_bytes(columns) // 4
    got = [Tensor(part.memory, (part.rows, row_words), "u32", format.grid_bytes // 4).numpy() for part in parts]
    expected = format.repack(matrix.read(0, rows), columns).view(np.uint32)
    return Case(lambda: matrix.upload(device), require_close(np.concatenate(got), expected, 0))
