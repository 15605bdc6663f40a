"""From a layer's Q, K and V to attention's inputs: the heads' norms, RoPE, and the move into the cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gpuffn.checks import Array
from gpuffn.kernels.kv_cache import CACHE_DTYPES, Heads, KVCache
from gpuffn.kernels.positions import Positions
from gpuffn.kernels.rows import row_launch
from gpuffn.runtime.bindings import Read, Write
from gpuffn.runtime.device import Device
from gpuffn.runtime.kernel import builtin
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import Tensor, tensor

_FINE_POSITIONS = 128  # as in shaders/attention/rope.wgsl

CACHE_BINDINGS = {"positions": Read("u32", quads=True), "blocks": Read("u32")}
CACHE_PARAMS = dict.fromkeys(["heads", "kv_heads", "first_block", "block_count"], "u32")
ROPE_BINDINGS = {"projections": Read(), "angles": Read(), "norm_weights": Read(optional=True)}
ROPE_PARAMS = dict.fromkeys(["stride", "stored_heads", "pairs", "long_angles", "normed_kinds", "growth_period"], "u32")
ROPE_PARAMS |= dict.fromkeys(["eps", "scale", "growth_beta"], "f32")
ROTATE = {
    dtype: builtin(
        "attention/rotate.wgsl",
        CACHE_BINDINGS | ROPE_BINDINGS | {"queries": Write(quads=True), "cache": Write("u32", quads=dtype == "f16")},
        CACHE_PARAMS | ROPE_PARAMS | {"tokens": "u32"},
    )
    for dtype in CACHE_DTYPES
}


class QueryGrowth(NamedTuple):
    """Llama 4's sharpening of attention: a query is multiplied by 1 + beta · ln(1 + ⌊position / period⌋)."""

    beta: float = 0.0
    period: int = 1


class Angles:
    """RoPE's rotations for `context` positions. `frequencies` has one set, or LongRoPE's short and long ones."""

    def __init__(
        self,
        device: Device,
        frequencies: Sequence[Array],
        context: int,
        interleaved: bool,
        magnitude: float = 1.0,
        query_growth: QueryGrowth = QueryGrowth(),  # noqa: B008 (immutable)
        sections: tuple[int, ...] | None = None,
    ) -> None:
        positions = np.concatenate([np.arange(_FINE_POSITIONS), np.arange(0, context, _FINE_POSITIONS)])
        angles = positions[:, None] * np.array(frequencies, np.float64)[:, None]
        rotations = np.stack([np.cos(angles), np.sin(angles)], axis=-1)
        rotations[:, :_FINE_POSITIONS] *= magnitude
        self.query_growth = query_growth
        self.sections = sections
        self.table = tensor(rotations, device=device)
        self.pairs, self.interleaved = angles.shape[-1], interleaved
        self.long_start = len(positions) * (len(frequencies) - 1)


@dataclass(frozen=True)
class HeadNorms:
    weights: Tensor
    """[3, head size], for queries, keys and values."""
    eps: float
    values_too: bool


def cache_arguments(positions: Positions, heads: Heads) -> dict[str, Any]:
    blocks = positions.block_tables[heads.window].blocks
    return {"positions": positions.tokens, "blocks": blocks, "heads": heads.count, "kv_heads": heads.kv_count}


def head_template(heads: Heads, cache: KVCache) -> dict[str, Any]:
    return {"head_size": heads.size, "padded_size": heads.padded_size, "cache_dtype": cache.dtype}


def rope_arguments(projections: Tensor, heads: Heads, angles: Angles, norms: HeadNorms | None) -> dict[str, Any]:
    stride = projections.shape[-1]
    return {
        "projections": projections,
        "angles": angles.table,
        "norm_weights": norms and norms.weights,
        "stride": stride,
        "stored_heads": heads.kv_count if stride > heads.count * heads.size else 0,
        "pairs": angles.pairs,
        "long_angles": angles.long_start,
        "normed_kinds": 3 if norms and norms.values_too else 2,
        "eps": norms.eps if norms else 0.0,
        "scale": heads.scale,
        "growth_beta": angles.query_growth.beta,
        "growth_period": angles.query_growth.period,
    }


def record_rotation(
    recorder: CommandRecorder,
    projections: Tensor,
    positions: Positions,
    heads: Heads,
    angles: Angles,
    cache: KVCache,
    norms: HeadNorms | None = None,
) -> Tensor:
    """Store the keys and values, and return the queries, rotated and scaled.

    A row of `projections` is Q, K and V; or Q and K, where the values are the keys before their norm and rotation;
    or Q alone, where another layer fills the cache.
    """
    tokens, arguments = projections.shape[0], rope_arguments(projections, heads, angles, norms)
    queries, stored = recorder.empty((tokens, heads.count, heads.padded_size)), arguments["stored_heads"]
    template = head_template(heads, cache) | {"interleaved": angles.interleaved}
    if positions.has_images and angles.sections:
        template["sections"] = angles.sections
    workgroups, options = row_launch(recorder.device, tokens * (heads.count + 2 * stored), heads.size, **template)
    for part in positions.block_tables[heads.window].parts[: None if stored else 1]:
        ROTATE[cache.dtype].record(
            recorder,
            workgroups,
            label="rope",
            cost=8 * projections.size,
            **(options | arguments | cache_arguments(positions, heads) | cache.arguments(part)),
            queries=queries,
            tokens=tokens,
        )
    return queries
