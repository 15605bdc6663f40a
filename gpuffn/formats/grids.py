"""The IQ1, IQ2 and IQ3 dtypes, in which an index picks four or eight weights from a fixed table, the grid."""

import functools
from typing import NamedTuple

import numpy as np

from gpuffn.checks import Array


@functools.cache
def _values(dtype: str) -> Array:
    """float32 [entries, 4 or 8]."""
    import gguf  # slow to import, and few models need it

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


def _split(words: Array, width: int, count: int) -> Array:
    """[blocks, n] as [blocks, n · count] fields of `width` bits, the lowest first."""
    fields: Array = words[..., None].astype(np.uint32) >> np.arange(count, dtype=np.uint32) * width & (1 << width) - 1
    return fields.reshape(len(words), -1)


def _with_parity(signs: Array) -> Array:
    """Seven signs are stored, and the eighth makes the number of negatives even."""
    return np.asarray(signs | (np.bitwise_count(signs) & 1) << 7)


def _scaled(unit: Array, scales: Array, weights: Array) -> Array:
    """Each of a block's `scales` covers an equal share of its weights."""
    factors = unit.astype(np.float32)[:, None] * scales.astype(np.float32)
    return np.asarray(factors[..., None] * weights.reshape(*scales.shape, -1))


def _signed(dtype: str, indices: Array, signs: Array) -> Array:
    magnitudes = _values(dtype)[indices].reshape(len(indices), -1)
    return np.where(_split(signs, 1, 8), -magnitudes, magnitudes)


def decode_iq2_xxs(blocks: Array) -> Array:
    indices, rest = blocks["runs"][..., 0], blocks["runs"][..., 1]
    weights = _signed("iq2_xxs", _split(indices, 8, 4), _with_parity(_split(rest, 7, 4)))
    return _scaled(blocks["d"], (2 * (rest >> 28) + 1) / 8, weights)


def decode_iq2_xs(blocks: Array) -> Array:
    weights = _signed("iq2_xs", blocks["qs"] & 511, _with_parity(blocks["qs"] >> 9))
    return _scaled(blocks["d"], (2 * _split(blocks["scales"], 4, 2) + 1) / 8, weights)


def decode_iq2_s(blocks: Array) -> Array:
    weights = _signed("iq2_s", blocks["qs"] | _split(blocks["qh"], 2, 4) << 8, blocks["signs"])
    return _scaled(blocks["d"], (2 * _split(blocks["scales"], 4, 2) + 1) / 8, weights)


def decode_iq3_xxs(blocks: Array) -> Array:
    weights = _signed("iq3_xxs", blocks["qs"], _with_parity(_split(blocks["signs"], 7, 4)))
    return _scaled(blocks["d"], (2 * (blocks["signs"] >> 28) + 1) / 4, weights)


def decode_iq3_s(blocks: Array) -> Array:
    weights = _signed("iq3_s", blocks["qs"] | _split(blocks["qh"], 1, 8) << 8, blocks["signs"])
    return _scaled(blocks["d"], 2 * _split(blocks["scales"], 4, 2) + 1, weights)


def _shifted(indices: Array, is_down: Array) -> Array:
    """IQ1's weights are −1, 0 or 1, moved up or down by an eighth."""
    weights = _values("iq1_s")[indices].reshape(*is_down.shape, -1)
    return np.asarray(weights + np.where(is_down, np.float32(-0.125), np.float32(0.125))[..., None])


def decode_iq1_s(blocks: Array) -> Array:
    weights = _shifted(blocks["qs"] | _split(blocks["qh"], 3, 4) << 8, blocks["qh"] >> 15)
    return _scaled(blocks["d"], 2 * (blocks["qh"] >> 12 & 7) + 1, weights)


def decode_iq1_m(blocks: Array) -> Array:
    high = _split(blocks["qh"], 4, 2)
    unit = np.bitwise_or.reduce(blocks["scales"] >> 12 << np.arange(0, 16, 4, dtype=np.uint16), axis=1)
    weights = _shifted(blocks["qs"] | (high & 7) << 8, high >> 3)
    return _scaled(unit.view(np.float16), 2 * _split(blocks["scales"], 3, 4) + 1, weights)
