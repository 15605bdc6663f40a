"""Causal grouped-query attention of a ragged batch, over a paged cache."""

from typing import Any

from gpuffn.kernels import rotation
from gpuffn.kernels.attention_schedules import attention_passes, choose_schedule, most_splits
from gpuffn.kernels.kv_cache import CACHE_DTYPES, Heads, KVCache
from gpuffn.kernels.operands import groups
from gpuffn.kernels.positions import Positions
from gpuffn.kernels.rotation import Angles, HeadNorms
from gpuffn.kernels.stages import Stage, current_stage
from gpuffn.runtime.bindings import Read, Write
from gpuffn.runtime.kernel import Kernel, builtin
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import Tensor


def _kernel(shader: str, source: str) -> Kernel:
    bindings = rotation.CACHE_BINDINGS | {"sequences": Read("u32", quads=True)}
    bindings |= {"partials": Write(quads=True, optional=True), "output": Write(optional=True)}
    names = ["workgroups", "sequence_count", "splits", "window", "first_position", "end_position", "resume", "octets"]
    names += ["least_share", "aligns_steps"]
    params = rotation.CACHE_PARAMS | dict.fromkeys(names, "u32")
    if source == "fused":
        bindings |= rotation.ROPE_BINDINGS | {"cache": Write("u32", quads=True)}
        params |= rotation.ROPE_PARAMS
    else:
        bindings |= {"query_heads": Read(quads=True), "cache": Read("u32", quads=source == "f16")}
    return builtin(f"attention/{shader}.wgsl", bindings, params, checked=shader == "software")


ATTEND = {
    (shader, source): _kernel(shader, source)
    for shader in ("software", "tiled", "matrix")
    for source in (CACHE_DTYPES if shader == "matrix" else (*CACHE_DTYPES, "fused"))
}
"""By the cache's dtype, or with RoPE fused in."""
COMBINE = builtin(
    "attention/combine.wgsl",
    {"partials": Read(quads=True), "sinks": Read(optional=True), "output": Write()},
    dict.fromkeys(["queries", "heads", "splits", "head_size", "padded_size"], "u32"),
)


def record_attention(
    recorder: CommandRecorder,
    projections: Tensor,
    positions: Positions,
    heads: Heads,
    angles: Angles,
    cache: KVCache,
    norms: HeadNorms | None = None,
    sinks: Tensor | None = None,
    precision: str = "exact",
) -> Tensor:
    """`record_rotation`, and then each query over its own sequence so far: [tokens, heads · head size]."""
    device, tokens, sequences = recorder.device, projections.shape[0], positions.sequences.shape[0]
    passes = attention_passes(device, positions, heads)
    schedule = choose_schedule(device, positions, heads, cache.dtype, precision)
    template = rotation.head_template(heads, cache) | schedule.template
    template["in_passes"] = len(passes) > 1
    if positions.looks_ahead:
        template["looks_ahead"] = True
    arguments: dict[str, Any] = rotation.cache_arguments(positions, heads)
    # In decode a workgroup needs no key that another one rotates, so RoPE needs no dispatch of its own.
    if positions.is_decode and len(passes) == 1 and cache.dtype == "f16" and heads.size <= 256:
        source, template["interleaved"] = "fused", angles.interleaved
        arguments |= rotation.rope_arguments(projections, heads, angles, norms)
    else:
        source = cache.dtype
        arguments["query_heads"] = rotation.record_rotation(
            recorder, projections, positions, heads, angles, cache, norms
        )

    # Each sequence's queries start a new tile; see `tile_of` in shaders/attention/common.wgsl.
    tiles = (tokens * (heads.count // heads.kv_count) + sequences * (schedule.queries - 1)) // schedule.queries
    workgroups, queries = tiles * heads.kv_count * schedule.splits, tokens * heads.count
    # The same on every adapter, so that plans hold.
    partials = recorder.empty((queries, most_splits(device, positions, heads), heads.padded_size + 4))
    output = recorder.empty((tokens, heads.count * heads.size))
    is_whole = schedule.splits == len(passes) == 1 and sinks is None and not schedule.always_combines
    for index, (first, count, part) in enumerate(passes):
        ATTEND[schedule.shader, source].record(
            recorder,
            workgroups,
            label="attention",
            cost=2 * queries * heads.size * count,
            template=template,
            **(arguments | cache.arguments(part)),
            output=output if is_whole else None,
            partials=None if is_whole else partials,
            sequences=positions.sequences,
            workgroups=workgroups,
            sequence_count=sequences,
            splits=schedule.splits,
            window=min(heads.window or positions.length, positions.length),
            first_position=first,
            end_position=first + count,
            resume=int(index > 0),
            least_share=schedule.least_share,
            aligns_steps=int(current_stage() is Stage.PROMPT),
            octets=heads.padded_size // 8,
        )
    if not is_whole:
        COMBINE.record(
            recorder,
            groups(queries * groups(heads.size, 4), 64),
            label="attention_combine",
            partials=partials,
            sinks=sinks,
            output=output,
            queries=queries,
            heads=heads.count,
            splits=schedule.splits,
            head_size=heads.size,
            padded_size=heads.padded_size,
        )
    return output
