"""Causal grouped-query attention of a ragged batch, over a paged cache."""

from typing import Any, NamedTuple

from gpuffn.kernels import rotation
from gpuffn.kernels.families import family_of
from gpuffn.kernels.fast_schedules import PRECISE_TOKENS
from gpuffn.kernels.kv_cache import CACHE_DTYPES, Heads, KVCache
from gpuffn.kernels.operands import chunks, groups, power_of_two
from gpuffn.kernels.positions import Positions
from gpuffn.kernels.rotation import Angles, HeadNorms
from gpuffn.kernels.stages import STEP_TOKENS, Stage, current_stage
from gpuffn.runtime.adapter_info import MatrixUnits
from gpuffn.runtime.bindings import Read, Write
from gpuffn.runtime.device import Device
from gpuffn.runtime.kernel import Kernel, builtin
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import Tensor

SHORT_CONTEXT = 128
"""Up to here the positions are not split."""
_PASS_POSITIONS = 1 << 14  # the most that one invocation walks, well under the drivers' loop cap
_MAX_SPLITS, _LEAST_SHARE, _SPLIT_TOKENS = 32, 64, 128
_TILE_SIZE, _MAX_TILE_QUERIES = 128, 32  # as in shaders/attention/tiled.wgsl
_MATRIX_KEYS = 64  # as in shaders/attention/matrix.wgsl
_PREFILL_KEYS = {"f16": 3, "q8_0": 2}  # as many as fit the registers


def _kernel(shader: str, source: str) -> Kernel:
    bindings = rotation.CACHE_BINDINGS | {"sequences": Read("u32", quads=True)}
    bindings |= {"partials": Write(quads=True, optional=True), "output": Write(optional=True)}
    names = ["workgroups", "sequence_count", "splits", "window", "first_position", "end_position", "resume", "octets"]
    names += ["aligns_steps"]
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


class _Schedule(NamedTuple):
    shader: str
    queries: int
    """For one workgroup."""
    keys: int
    """That one invocation scores at a time."""
    splits: int
    matrix_units: MatrixUnits | None = None

    @property
    def template(self) -> dict[str, object]:
        template: dict[str, object] = {"queries": self.queries, "keys": self.keys, "units": self.matrix_units}
        if units := self.matrix_units:
            fragments = self.queries // units.m * _MATRIX_KEYS // units.n
            template["size"] = min(8 * self.queries, fragments * units.lanes)  # a query's team has up to eight members
        return template


def _seen(positions: Positions, heads: Heads) -> int:
    """The most positions that the queries of one workgroup see."""
    span = 0 if positions.is_decode else _MAX_TILE_QUERIES
    return min(positions.length, (heads.window or positions.length) + span)


def attention_passes(device: Device, positions: Positions, heads: Heads) -> list[tuple[int, int, int]]:
    """(first, count) of the visible positions, and the part of the cache, for each dispatch. There is usually one."""
    tokens = STEP_TOKENS if current_stage() is Stage.PROMPT else positions.tokens.shape[0]
    position_cost = 2 * tokens * heads.count * heads.size
    stretches = chunks(_seen(positions, heads), max(1, min(_PASS_POSITIONS, device.work_budget // position_cost)))
    return [(*stretch, part) for stretch in stretches for part in positions.block_tables[heads.window].parts]


def _most_splits(device: Device, positions: Positions, heads: Heads) -> int:
    """A few queries cannot fill a device, so the positions are shared out as well."""
    tokens, seen = positions.tokens.shape[0], _seen(positions, heads)
    fitting = device.span_bytes // (4 * tokens * heads.count * (heads.padded_size + 4))
    most = min(_MAX_SPLITS, groups(seen, _LEAST_SHARE), _SPLIT_TOKENS // tokens, fitting)
    return max(1, most) if seen > SHORT_CONTEXT else 1


def takes_matrix_units(device: Device, positions: Positions, heads: Heads, precision: str) -> bool:
    is_prefill = not positions.is_decode and positions.tokens.shape[0] > PRECISE_TOKENS
    has_memory = heads.padded_size <= 256 or device.capabilities.workgroup_bytes > 32 << 10
    fits = has_memory and heads.padded_size <= family_of(device).matrix_head_size
    return is_prefill and fits and precision == "fast" and bool(device.capabilities.prefers_matrices)


def _schedule(device: Device, positions: Positions, heads: Heads, dtype: str, precision: str) -> _Schedule:
    # A split sum would change with the number of tokens.
    splits = 1 if current_stage() is Stage.PROMPT else _most_splits(device, positions, heads)
    if takes_matrix_units(device, positions, heads, precision):
        queries = _MAX_TILE_QUERIES if heads.padded_size <= 128 else 16  # as many as fit the workgroup's memory
        return _Schedule("matrix", queries, 1, splits, device.capabilities.matrix_units)
    if not family_of(device).cooperative:
        is_long = positions.is_decode and _seen(positions, heads) > 2 * SHORT_CONTEXT
        return _Schedule("software", 8, 1, min(splits, 2) if is_long else 1)
    # A band is four queries. It needs a lane for every eight dimensions, and workgroup memory for the queries.
    room = _TILE_SIZE if device.capabilities.workgroup_bytes >= 32 << 10 else _TILE_SIZE // 4
    most = max(1, min(_MAX_TILE_QUERIES // 4, room // power_of_two(heads.padded_size // 8)))
    if positions.is_decode:
        return _Schedule("tiled", 4 * min(most, power_of_two(groups(heads.count // heads.kv_count, 4))), 1, splits)
    return _Schedule("tiled", 4 * most, min(_PREFILL_KEYS[dtype], max(1, most // 2)), splits)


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
    schedule = _schedule(device, positions, heads, cache.dtype, precision)
    template = rotation.head_template(heads, cache) | schedule.template
    template["in_passes"] = len(passes) > 1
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
    partials = recorder.empty((queries, _most_splits(device, positions, heads), heads.padded_size + 4))
    output = recorder.empty((tokens, heads.count * heads.size))
    is_whole = schedule.splits == len(passes) == 1 and sinks is None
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
