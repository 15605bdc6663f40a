"""The IQ1, IQ2 and IQ3 dtypes, in which an index picks four or eight weights from a fixed table, the grid."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpuffn.checks import Array


@functools.cache
def _values(dtype: str) -> Array:
    """Give the grid as float32 of shape [entries, 4 or 8]."""
    import gguf  # It is slow to import, and few models need it.

    source = getattr(gguf.quants, dtype.upper())
    source.init_grid()
    return np.asarray(source.grid[0, 0])


class Grid(NamedTuple):
    dtype: str
    entries: int
    width: int

    @property
    def nbytes(self) -> int:
        return 4 * self.entries

    def packed(self) -> Array:
        """A word for each entry. Four weights are its bytes; eight are ranks from 0 to 2, in low and then high nibbles."""
        values = _values(self.dtype)
        if self.width == 8:
            ranks = np.searchsorted(np.unique(values), values)
            values = ranks[:, :4] | ranks[:, 4:] << 4
        return values.astype(np.uint8).reshape(-1)


def decoder(dtype: str) -> Callable[[Array], Array]:
    """The gguf package decodes these dtypes, since it holds their grids."""

    def decode(blocks: Array) -> Array:
        import gguf

        # The package loops over rows in Python, so it gets all the blocks as one row.
        row = np.ascontiguousarray(blocks).view(np.uint8).reshape(1, -1)
        return gguf.quants.dequantize(row, gguf.GGMLQuantizationType[dtype.upper()]).reshape(len(blocks), -1)

    return decode
