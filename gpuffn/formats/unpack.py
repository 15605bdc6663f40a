"""ggml's bit layouts, undone on the host. Words are laid out [..., block], so that NumPy's inner loops are long."""

from collections.abc import Callable

import numpy as np

from gpuffn.checks import Array


def _fields(blocks: Array, name: str, words: int, width: int) -> Array:
    """Split a field in which each group of `words` words holds several stretches of `width`-bit quants."""
    groups = np.ascontiguousarray(blocks[name].T).reshape(-1, 1, words, len(blocks))
    shifts = np.arange(0, 8, width, dtype=np.uint32).reshape(-1, 1, 1)
    fields: Array = (groups >> shifts) & (((1 << width) - 1) * 0x01010101)
    return fields.reshape(-1, 8, len(blocks))


def nibble_quants(blocks: Array) -> Array:
    return _fields(blocks, "qs", 4, 4)


def q5_quants(blocks: Array) -> Array:
    high = (np.ascontiguousarray(blocks["qh"]) >> np.arange(0, 32, 4, dtype=np.uint32)[:, None]) & 15
    # The product moves bit i of a nibble to bit 4 of byte i.
    quants: Array = nibble_quants(blocks) | (high * 0x02040810 & 0x10101010)
    return quants


def q4_k_quants(blocks: Array) -> Array:
    return _fields(blocks, "qs", 8, 4)


def q6_k_quants(blocks: Array) -> Array:
    quants: Array = _fields(blocks, "ql", 16, 4) | _fields(blocks, "qh", 8, 2) << 4
    return quants


def _values(quants: Array, groups: int = 1) -> Array:
    """Quant words as float32 [block, group, weight]."""
    count = quants.shape[-1]
    return np.ascontiguousarray(quants.reshape(-1, count).T).view(np.uint8).reshape(count, groups, -1).astype("f4")


def _half(blocks: Array, name: str) -> Array:
    return blocks[name].astype(np.float32)[:, None, None]


def decode_float(blocks: Array) -> Array:
    return blocks.astype(np.float32)


def decode_q8_0(blocks: Array) -> Array:
    values: Array = _half(blocks, "d") * blocks["qs"][:, None]
    return values


def symmetric(quants: Callable[[Array], Array], zero: int) -> Callable[[Array], Array]:
    return lambda blocks: _half(blocks, "d") * (_values(quants(blocks)) - zero)


def six_bit_scales(quants: Callable[[Array], Array]) -> Callable[[Array], Array]:
    def decode(blocks: Array) -> Array:
        scales, mins, rest = np.split(blocks["scales"][..., None], 3, axis=1)
        scales = np.concatenate([scales & 63, (rest & 15) | (scales >> 6 << 4)], axis=1)
        mins = np.concatenate([mins & 63, (rest >> 4) | (mins >> 6 << 4)], axis=1)
        values: Array = _half(blocks, "d") * scales * _values(quants(blocks), 8) - _half(blocks, "dmin") * mins
        return values

    return decode


def decode_q6_k(blocks: Array) -> Array:
    values: Array = _half(blocks, "d") * blocks["scales"][..., None] * (_values(q6_k_quants(blocks), 16) - 32)
    return values
