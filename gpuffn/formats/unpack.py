"""ggml's bit layouts, undone on the host. Words are laid out [..., block], so that NumPy's inner loops are long.

`gguf.quants` gives the same values, but takes 1.4 to 5 times as long, and cannot give the bare quants that repacking needs.
"""

import functools
import operator
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpuffn.checks import Array

_IQ4_LEVELS = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.float32)
_FP4_LEVELS = np.outer([1, -1], [0, 1, 2, 3, 4, 6, 8, 12]).astype(np.float32).ravel()  # doubled


class QuantField(NamedTuple):
    """A field of a block that has `width` bits of each quant, from bit `shift`."""

    name: str
    words: int
    """Each group of this many words holds several stretches of quants, one above another in its bytes.

    It is 0 for a field that is simply one bit for each weight, in order.
    """
    width: int
    shift: int = 0

    def quants(self, blocks: Array) -> Array:
        if not self.words:
            nibbles = (np.ascontiguousarray(blocks[self.name]) >> np.arange(0, 32, 4, dtype=np.uint32)[:, None]) & 15
            bits: Array = nibbles * 0x00204081 & 0x01010101  # the product moves bit i of a nibble to byte i
        else:
            groups = np.ascontiguousarray(blocks[self.name].T).reshape(-1, 1, self.words, len(blocks))
            shifts = np.arange(0, 8, self.width, dtype=np.uint32).reshape(-1, 1, 1)
            bits = (groups >> shifts) & (((1 << self.width) - 1) * 0x01010101)
        return (bits << self.shift if self.shift else bits).reshape(-1, 8, len(blocks))


class Quants:
    """Where a dtype's quants lie in its blocks. shaders/runtime/repack.wgsl reads the same fields."""

    def __init__(self, *fields: QuantField) -> None:
        self.fields = fields

    def __call__(self, blocks: Array) -> Array:
        """Blocks [n] to uint32 [runs, 8, n]: a quad in each word."""
        return functools.reduce(operator.or_, (field.quants(blocks) for field in self.fields))


nibble_quants = Quants(QuantField("qs", 4, 4))
q5_quants = Quants(QuantField("qs", 4, 4), QuantField("qh", 0, 1, shift=4))
q2_k_quants = Quants(QuantField("qs", 8, 2))
q3_k_quants = Quants(QuantField("qs", 8, 2), QuantField("qh", 8, 1, shift=2))
q4_k_quants = Quants(QuantField("qs", 8, 4))
q5_k_quants = Quants(QuantField("qs", 8, 4), QuantField("qh", 8, 1, shift=4))
q6_k_quants = Quants(QuantField("ql", 16, 4), QuantField("qh", 8, 2, shift=4))


def _values(quants: Array, groups: int = 1) -> Array:
    """Quant words as float32 [block, group, weight]."""
    count = quants.shape[-1]
    return np.ascontiguousarray(quants.reshape(-1, count).T).view(np.uint8).reshape(count, groups, -1).astype("f4")


def _half(blocks: Array, name: str) -> Array:
    return blocks[name].astype(np.float32)[:, None, None]


def decode_float(blocks: Array) -> Array:
    return blocks.astype(np.float32)


def decode_bf16(blocks: Array) -> Array:
    return (blocks.astype(np.uint32) << 16).view(np.float32)


def decode_q8_0(blocks: Array) -> Array:
    values: Array = _half(blocks, "d") * blocks["qs"][:, None]
    return values


def symmetric(quants: Callable[[Array], Array], zero: int) -> Callable[[Array], Array]:
    return lambda blocks: _half(blocks, "d") * (_values(quants(blocks)) - zero)


def with_offset(quants: Callable[[Array], Array]) -> Callable[[Array], Array]:
    return lambda blocks: _half(blocks, "d") * _values(quants(blocks)) + _half(blocks, "m")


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


def decode_q2_k(blocks: Array) -> Array:
    scales = blocks["scales"][..., None] & 15
    mins = blocks["scales"][..., None] >> 4
    values: Array = _half(blocks, "d") * scales * _values(q2_k_quants(blocks), 16) - _half(blocks, "dmin") * mins
    return values


def decode_q3_k(blocks: Array) -> Array:
    low = blocks["scales"][:, :8]
    high = blocks["scales"][:, 8:]
    scales = np.hstack([low & 15, low >> 4]) | np.hstack([high >> shift & 3 for shift in range(0, 8, 2)]) << 4
    values: Array = _half(blocks, "d") * (scales[..., None].astype("f4") - 32) * (_values(q3_k_quants(blocks), 16) - 4)
    return values


def decode_iq4_nl(blocks: Array) -> Array:
    values: Array = _half(blocks, "d") * _IQ4_LEVELS[_values(nibble_quants(blocks)).astype(np.uint8)]
    return values


def decode_iq4_xs(blocks: Array) -> Array:
    runs = np.arange(8, dtype=np.uint32)
    scales = (blocks["scales_low"][:, None] >> 4 * runs & 15) | (blocks["scales_high"][:, None] >> 2 * runs & 3) << 4
    levels = _IQ4_LEVELS[_values(nibble_quants(blocks), 8).astype(np.uint8)]
    values: Array = _half(blocks, "d") * (scales[..., None].astype("f4") - 32) * levels
    return values


def decode_mxfp4(blocks: Array) -> Array:
    scales = np.ldexp(np.float32(1), blocks["e"].astype(np.int32) - 128)
    values: Array = scales[:, None, None] * _FP4_LEVELS[_values(nibble_quants(blocks)).astype(np.uint8)]
    return values
