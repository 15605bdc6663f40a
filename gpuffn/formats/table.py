"""The weight dtypes. A new one is a row here and a decoder in shaders/formats/."""

from dataclasses import replace
from typing import Any

import numpy as np

from gpuffn import checks
from gpuffn.formats import blocks, grids, quantizers, unpack
from gpuffn.formats.format import RUN, Bits, Bytes, Format, RunBytes
from gpuffn.formats.grids import Grid


def _floats(name: str, ggml_type: int, scalar: type[Any]) -> Format:
    fields = np.dtype(scalar)
    planes = tuple(Bytes(f"part{start // 16}", start, 16) for start in range(0, RUN * fields.itemsize, 16))
    return Format(name, ggml_type, 1, fields, planes, unpack.decode_float, encode=lambda values: values.astype(fields))


_NIBBLES = Bits("low", 0, 4)
_FIFTH_BIT = Bits("high", 4, 1)
_TWO_BITS = Bits("low", 0, 2)
_UNIT = Bytes("unit", 0, 2)

# fmt: off
FORMATS = {entry.name: entry for entry in (
    _floats("f32", 0, np.float32),
    _floats("f16", 1, np.float16),
    replace(_floats("bf16", 30, np.uint16), decode=unpack.decode_bf16, encode=quantizers.bf16),
    Format("q8_0", 8, 32, blocks.Q8_0, (Bytes("first", 2, 16), Bytes("second", 18, 16), Bytes("scale", 0, 2)),
           unpack.decode_q8_0, encode=quantizers.q8_0, zero=128),
    Format("q5_0", 6, 32, blocks.Q5_0, (_NIBBLES, _FIFTH_BIT, Bytes("scale", 0, 2)),
           unpack.symmetric(unpack.q5_quants, 16), unpack.q5_quants, quantizers.q5_0, zero=16),
    Format("q4_k", 12, 256, blocks.Q4_K, (_NIBBLES, Bytes("header", 0, 16)),
           unpack.six_bit_scales(unpack.q4_k_quants), unpack.q4_k_quants, quantizers.q4_k),
    Format("q6_k", 14, 256, blocks.Q6_K, (_NIBBLES, Bytes("scales", 192, 16), Bits("high", 4, 2), Bytes("unit", 208, 2)),
           unpack.decode_q6_k, unpack.q6_k_quants, quantizers.q6_k, scale_size=16, zero=32),
    Format("q4_0", 2, 32, blocks.Q4_0, (_NIBBLES, Bytes("scale", 0, 2)),
           unpack.symmetric(unpack.nibble_quants, 8), unpack.nibble_quants, zero=8),
    Format("q4_1", 3, 32, blocks.Q4_1, (_NIBBLES, Bytes("scale", 0, 4)),
           unpack.with_offset(unpack.nibble_quants), unpack.nibble_quants),
    Format("q5_1", 7, 32, blocks.Q5_1, (_NIBBLES, _FIFTH_BIT, Bytes("scale", 0, 4)),
           unpack.with_offset(unpack.q5_quants), unpack.q5_quants),
    Format("q2_k", 10, 256, blocks.Q2_K, (Bytes("scales", 0, 16), _TWO_BITS, Bytes("units", 80, 4)),
           unpack.decode_q2_k, unpack.q2_k_quants, scale_size=16),
    Format("q3_k", 11, 256, blocks.Q3_K, (Bytes("header", 96, 14), _TWO_BITS, Bits("high", 2, 1)),
           unpack.decode_q3_k, unpack.q3_k_quants, scale_size=16, zero=4),
    Format("q5_k", 13, 256, blocks.Q5_K, (_NIBBLES, Bytes("header", 0, 16), _FIFTH_BIT),
           unpack.six_bit_scales(unpack.q5_k_quants), unpack.q5_k_quants),
    Format("iq4_nl", 20, 32, blocks.IQ4_NL, (_NIBBLES, Bytes("scale", 0, 2)),
           unpack.decode_iq4_nl, unpack.nibble_quants, zero=128),
    Format("iq4_xs", 23, 256, blocks.IQ4_XS, (_NIBBLES, Bytes("header", 0, 8)),
           unpack.decode_iq4_xs, unpack.nibble_quants, zero=128),
    Format("mxfp4", 39, 32, blocks.MXFP4, (_NIBBLES, Bytes("exponent", 0, 1)),
           unpack.decode_mxfp4, unpack.nibble_quants, zero=12),
    Format("iq1_s", 19, 256, blocks.IQ1_S, (RunBytes("low", 2, 4), RunBytes("high", 34, 2), _UNIT),
           grids.decoder("iq1_s"), zero=9, grid=Grid("iq1_s", 2048, 8)),
    Format("iq1_m", 29, 256, blocks.IQ1_M, (RunBytes("low", 0, 4), RunBytes("high", 32, 2), Bytes("scales", 48, 8)),
           grids.decoder("iq1_m"), scale_size=16, zero=9, grid=Grid("iq1_s", 2048, 8)),
    Format("iq2_xxs", 16, 256, blocks.IQ2_XXS, (RunBytes("words", 2, 8), _UNIT),
           grids.decoder("iq2_xxs"), zero=64, grid=Grid("iq2_xxs", 256, 8)),
    Format("iq2_xs", 17, 256, blocks.IQ2_XS, (RunBytes("words", 2, 8), RunBytes("scales", 66, 1), _UNIT),
           grids.decoder("iq2_xs"), scale_size=16, zero=64, grid=Grid("iq2_xs", 512, 8)),
    Format("iq2_s", 22, 256, blocks.IQ2_S,
           (RunBytes("low", 2, 4), RunBytes("signs", 34, 4), RunBytes("high", 66, 1), RunBytes("scales", 74, 1), _UNIT),
           grids.decoder("iq2_s"), scale_size=16, zero=64, grid=Grid("iq2_s", 1024, 8)),
    Format("iq3_xxs", 18, 256, blocks.IQ3_XXS, (RunBytes("low", 2, 8), RunBytes("signs", 66, 4), _UNIT),
           grids.decoder("iq3_xxs"), zero=64, grid=Grid("iq3_xxs", 256, 4)),
    Format("iq3_s", 21, 256, blocks.IQ3_S,
           (RunBytes("low", 2, 8), RunBytes("signs", 74, 4), RunBytes("high", 66, 1), Bytes("scales", 106, 4), _UNIT),
           grids.decoder("iq3_s"), zero=64, grid=Grid("iq3_s", 512, 4)),
)}
# fmt: on
ENCODABLE = tuple(name for name, entry in FORMATS.items() if entry.encode)


def get_format(dtype: object, argument: str = "dtype") -> Format:
    return FORMATS[checks.dtype(argument, dtype, FORMATS)]
