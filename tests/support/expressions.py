"""Every elementwise op's WGSL, in few shaders, for the compilers that only check it."""

import gpuffn as gf
from gpuffn.ops.expressions import ROWS
from gpuffn.runtime.elementwise import record_elementwise

_TERMS_IN_A_SHADER = 16


def _of_floats():
    for row in ROWS:
        yield from row.floats.values() if isinstance(row.floats, dict) else [row.floats]
        yield from row.slopes


def record_every_expression(recorder):
    """A shader adds up many expressions, so that a compiler can drop none of them."""
    integers = [row.integers for row in ROWS]
    groups = {("f32", "f32"): _of_floats(), ("i32", "u32"): integers, ("u32", "i32"): integers}
    for dtypes, expressions in groups.items():
        operands = [gf.zeros(3, dtype, device=recorder.device) for dtype in dtypes]
        terms = [f"f32({each})" for each in dict.fromkeys(expressions) if each]
        for first in range(0, len(terms), _TERMS_IN_A_SHADER):
            total = " + ".join(terms[first : first + _TERMS_IN_A_SHADER])
            record_elementwise(recorder, "sum", total, operands, recorder.empty(3))
