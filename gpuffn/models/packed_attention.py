"""Attention within each sequence of a packed batch, in tensor ops, so that it has a gradient."""

from gpuffn.kernels.kv_cache import Heads
from gpuffn.models.batch import Packing
from gpuffn.models.rope import Rope
from gpuffn.ops.attention import banded_attention
from gpuffn.ops.elementwise import compute
from gpuffn.ops.rope import rotated
from gpuffn.ops.shapes import concat
from gpuffn.runtime.tensor import Tensor
from gpuffn.verify.proof import proven
from gpuffn.verify.uses import OpUse


def with_rope(x: Tensor, packing: Packing, rope: Rope, is_query: bool = False) -> Tensor:
    """x is [tokens, heads, size]."""
    config, size, given = rope.config, 2 * len(rope.frequencies[0]), packing.positions
    positions = Tensor(given.memory, given.shape, "i32", given.start)
    with proven(x.device, OpUse("RoPE")):
        places = positions.restrided(x.shape[:2], (1, 0))
        y = rotated(x[..., :size] if size < x.shape[-1] else x, places, rope.turns, config.interleaved)
    y = y if config.magnitude == 1 else y * config.magnitude
    y = concat([y, x[..., size:]], -1) if size < x.shape[-1] else y
    if is_query and config.query_growth.beta:
        periods = compute("query_growth", "a / b", [positions, config.query_growth.period], "i32", "i32")
        y = (
            y
            * compute("query_growth", "1.0 + b * logarithm(1.0 + a)", [periods, config.query_growth.beta])[
                :, None, None
            ]
        )
    return y


def packed_attention(q: Tensor, k: Tensor, v: Tensor, packing: Packing, heads: Heads) -> Tensor:
    """From [tokens, heads, size] to [tokens, heads · size]."""
    reach = (heads.window or len(q)) - 1
    queries, keys, values = (each.transpose(1, 0, 2) for each in (q, k, v))
    band = -reach, 0 if heads.causal else reach
    with proven(q.device, OpUse("packed attention")):
        output = banded_attention(queries, keys, values, heads.scale, band, spans=packing.spans)
    return output.transpose(1, 0, 2).reshape(len(q), -1)
