"""Attention within each sequence of a ragged batch: over a paged cache, or over whole sequences."""

from gpuffn import checks
from gpuffn.kernels.attention import record_attention
from gpuffn.kernels.attention_schedules import attention_passes, takes_matrix_units
from gpuffn.kernels.kv_cache import Heads, KVCache
from gpuffn.kernels.positions import Positions
from gpuffn.kernels.rotation import Angles, HeadNorms
from gpuffn.ops.attention import banded_attention
from gpuffn.ops.common import recorder
from gpuffn.ops.widening import widened
from gpuffn.runtime.tape import track_without_rule
from gpuffn.runtime.tensor import Tensor
from gpuffn.verify.proof import proven
from gpuffn.verify.uses import AttentionUse


def paged_attention(
    qkv: Tensor,
    places: Positions,
    cache: KVCache,
    angles: Angles,
    *,
    norms: HeadNorms | None,
    sinks: Tensor | None,
    precision: str,
) -> Tensor:
    """Apply the norms and RoPE, store the keys and values, and attend. It joins the open recorder."""
    active = recorder()
    heads = cache.heads
    use = AttentionUse(
        head_size=heads.size,
        group_size=heads.count // heads.kv_count,
        interleaved=angles.interleaved,
        normed=norms is not None,
        cache_dtype=cache.dtype,
        in_passes=len(attention_passes(active.device, places, heads)) > 1,
        sinks=sinks is not None,
        on_matrices=takes_matrix_units(active.device, places, heads, precision),
        looks_ahead=places.looks_ahead,
        sections=angles.sections if places.has_images else None,
    )
    rows = active.contiguous(widened(qkv))
    with proven(active.device, use):
        output = record_attention(active, rows, places, heads, angles, cache, norms, sinks, precision)
    track_without_rule("Attention over a cache", [qkv, norms and norms.weights, sinks], [output])
    return output


def _by_distance(bias: Tensor, heads: int, tokens: int) -> Tensor:
    """A view of [heads, queries, keys], whose diagonals each repeat one value of `bias`."""
    checks.same_shape("distance_bias", bias.shape, (heads, 2 * tokens - 1))
    head, step = bias.strides
    return bias.restrided((heads, tokens, tokens), (head, -step, step), (tokens - 1) * step)


def packed_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    spans: Tensor,
    heads: Heads,
    sinks: Tensor | None,
    distance_bias: Tensor | None,
) -> Tensor:
    """From operands of [tokens, heads, size] to [tokens, heads · size]. It joins the open recorder."""
    tokens = len(queries)
    reach = (heads.window or tokens) - 1
    output = banded_attention(
        queries.transpose(1, 0, 2),
        keys.transpose(1, 0, 2),
        values.transpose(1, 0, 2),
        heads.scale,
        band=(-reach, 0 if heads.causal else reach),
        bias=None if distance_bias is None else _by_distance(distance_bias.detach(), heads.count, tokens),
        spans=spans,
        sinks=sinks,
    )
    track_without_rule("A bias by distance", [distance_bias], [output])
    return output.transpose(1, 0, 2).reshape(tokens, -1)
