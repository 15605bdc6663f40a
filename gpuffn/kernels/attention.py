"""Causal grouped-query attention over an f16 cache, with RoPE."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gpuffn.checks import Array
from gpuffn.errors import UnsupportedError
from gpuffn.kernels.families import family_of
from gpuffn.kernels.operands import chunks, groups
from gpuffn.kernels.positions import Positions
from gpuffn.kernels.rows import row_launch
from gpuffn.runtime.bindings import Read, Write
from gpuffn.runtime.device import Device
from gpuffn.runtime.kernel import builtin
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import Tensor, tensor, zeros

MAX_HEAD_SIZE = 512
_FINE_POSITIONS = 128  # as in shaders/attention/rotate.wgsl
_SPLIT_POSITIONS = 1 << 14  # the most that one invocation walks, well under the drivers' loop cap
_MAX_SPLITS = 32
_OVERFLOW = 0x7E01  # as in shaders/attention/rotate.wgsl
_TILE_POSITIONS = 128  # as in shaders/attention/tiled.wgsl
SHORT_CONTEXT = 256
"""Up to here decoding does not split the positions."""

_POSITIONS = Read("u32", quads=True)
_CELLS = ["kv_heads", "capacity", "first_cell", "cells"]
ROTATE = builtin(
    "attention/rotate.wgsl",
    {
        "projections": Read(),
        "positions": _POSITIONS,
        "angles": Read(),
        "norm_weights": Read(optional=True),
        "queries": Write(),
        "cache": Write("u32"),
    },
    dict.fromkeys([*_CELLS, "tokens", "heads", "head_size", "padded_size", "stride", "first_value_head"], "u32")
    | {"pairs": "u32", "long_angles": "u32", "normed_kinds": "u32", "eps": "f32", "scale": "f32"}
    | {"growth_beta": "f32", "growth_period": "u32"},
)
ATTEND = {
    shader: builtin(
        f"attention/{shader}.wgsl",
        {
            "query_heads": Read(quads=True),
            "positions": _POSITIONS,
            "cache": _POSITIONS,
            "partials": Write(quads=True),
            "output": Write(optional=True),
        },
        dict.fromkeys([*_CELLS, "workgroups", "sequence_tokens", "group_size", "splits", "window"], "u32")
        | {"first_position": "u32", "end_position": "u32"},
        checked=shader == "software",
    )
    for shader in ("software", "tiled")
}
COMBINE = builtin(
    "attention/combine.wgsl",
    {"partials": Read(quads=True), "output": Write()},
    dict.fromkeys(["queries", "splits", "head_size", "padded_size"], "u32"),
)


@dataclass(frozen=True)
class Heads:
    count: int
    kv_count: int
    size: int
    scale: float
    window: int | None = None

    @property
    def padded_size(self) -> int:
        return groups(self.size, 8) * 8


class QueryGrowth(NamedTuple):
    """Llama 4's sharpening of attention: a query is multiplied by 1 + beta · ln(1 + ⌊position / period⌋)."""

    beta: float = 0.0
    period: int = 1


class Angles:
    """RoPE's rotations for `capacity` positions. `frequencies` has one set, or LongRoPE's short and long ones."""

    def __init__(
        self,
        device: Device,
        frequencies: Sequence[Array],
        capacity: int,
        interleaved: bool,
        magnitude: float = 1.0,
        query_growth: QueryGrowth = QueryGrowth(),  # noqa: B008 (immutable)
    ) -> None:
        positions = np.concatenate([np.arange(_FINE_POSITIONS), np.arange(0, capacity, _FINE_POSITIONS)])
        angles = positions[:, None] * np.array(frequencies, np.float64)[:, None]
        rotations = np.stack([np.cos(angles), np.sin(angles)], axis=-1)
        rotations[:, :_FINE_POSITIONS] *= magnitude
        self.query_growth = query_growth
        self.table = tensor(rotations, device=device)
        self.pairs, self.interleaved = angles.shape[-1], interleaved
        self.long_start = len(positions) * (len(frequencies) - 1)


@dataclass(frozen=True)
class HeadNorms:
    weights: Tensor
    """[3, head size], for queries, keys and values."""
    eps: float
    values_too: bool


class KVCache:
    """One layer's keys and values. A *cell* is one position of one slot; a part is as many cells as fit a binding."""

    def __init__(self, device: Device, heads: Heads, slots: int, capacity: int, part_cells: int | None = None) -> None:
        words = heads.kv_count * heads.padded_size
        if not (per_part := min(device.span_bytes // (4 * words), part_cells or slots * capacity)):
            raise UnsupportedError(f"One position's keys and values, {4 * words:,} bytes, are over the binding limit")
        self.capacity = capacity
        self.parts = {
            first: zeros((count, words), "u32", device=device) for first, count in chunks(slots * capacity, per_part)
        }

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts.values())

    def has_overflowed(self, slot: int, length: int) -> bool:
        """Whether a key or a value of a sequence was too large for f16. It waits, and reads them all."""
        start = slot * self.capacity
        for first, part in self.parts.items():
            cells, words = range(part.shape[0])[max(0, start - first) : max(0, start + length - first)], part.shape[1]
            if cells and _OVERFLOW in part.span(cells.start * words, len(cells) * words).numpy().view(np.uint16):
                return True
        return False

    def covering(self, slots: range, positions: range) -> list[dict[str, Any]]:
        """The kernels' arguments for each part that may hold these positions."""
        start, stop = slots[0] * self.capacity + positions.start, slots[-1] * self.capacity + positions.stop
        return [
            {"cache": part, "capacity": self.capacity, "first_cell": first, "cells": part.shape[0]}
            for first, part in self.parts.items()
            if first < stop and start < first + part.shape[0]
        ]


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
    stride = projections.shape[-1]
    kv_count = heads.kv_count if stride > heads.count * heads.size else 0
    queries = recorder.empty((positions.tokens, heads.count, heads.padded_size))
    rows = positions.tokens * (heads.count + 2 * kv_count)
    workgroups, options = row_launch(recorder.device, rows, 4 * heads.size, interleaved=angles.interleaved)
    for part in cache.covering(positions.slots, positions.bounds)[: None if kv_count else 1]:
        ROTATE.record(
            recorder,
            workgroups,
            label="rope",
            cost=8 * projections.size,
            **(options | part),
            projections=projections,
            positions=positions.table,
            angles=angles.table,
            norm_weights=norms and norms.weights,
            queries=queries,
            tokens=positions.tokens,
            heads=heads.count,
            kv_heads=kv_count,
            head_size=heads.size,
            padded_size=heads.padded_size,
            stride=stride,
            first_value_head=stride // heads.size - kv_count,
            pairs=angles.pairs,
            long_angles=angles.long_start,
            normed_kinds=3 if norms and norms.values_too else 2,
            eps=norms.eps if norms else 0.0,
            scale=heads.scale,
            growth_beta=angles.query_growth.beta,
            growth_period=angles.query_growth.period,
        )
    return queries


def record_attention(
    recorder: CommandRecorder, queries: Tensor, positions: Positions, heads: Heads, cache: KVCache
) -> Tensor:
    """Each query over its own sequence's cached positions, up to its own: [tokens, heads · head size]."""
    device, group_size = recorder.device, heads.count // heads.kv_count
    window = min(heads.window or cache.capacity, cache.capacity)
    visible = range(max(0, positions.bounds.start + 1 - window), positions.bounds.stop)
    count, partial_size = positions.tokens * heads.count, heads.padded_size + 4

    # Decode has too few queries to fill a device, so the positions are shared out as well.
    seen = min(window, len(visible))
    most_splits = min(_MAX_SPLITS, groups(seen, _TILE_POSITIONS), device.span_bytes // (4 * count * partial_size))
    most_splits = max(1, most_splits) if positions.sequence_tokens == 1 and seen > SHORT_CONTEXT else 1
    partials = recorder.empty((count, most_splits, partial_size))  # the same on every adapter, so that plans hold
    sequence_queries = positions.sequence_tokens * group_size
    if not family_of(device).cooperative:
        shader, tile, splits = "software", 8, min(most_splits, 2)
    else:
        shader, tile, splits = "tiled", 8 if sequence_queries > 4 and heads.size <= 256 else 4, most_splits
    workgroups = positions.sequences * groups(sequence_queries, tile) * heads.kv_count * splits

    position_cost = 2 * count * heads.size
    step = max(1, min(_SPLIT_POSITIONS * splits, device.work_budget // position_cost))
    stretches = [visible[first : first + length] for first, length in chunks(len(visible), step)]
    passes = [(stretch, part) for stretch in stretches for part in cache.covering(positions.slots, stretch)]
    output = recorder.empty((positions.tokens, heads.count * heads.size))
    is_whole = splits == len(passes) == 1
    for index, (stretch, part) in enumerate(passes):
        ATTEND[shader].record(
            recorder,
            workgroups,
            label="attention",
            cost=position_cost * min(len(stretch), window + positions.sequence_tokens),
            template={"queries": tile, "head_size": heads.size, "padded_size": heads.padded_size, "resume": index > 0},
            **part,
            query_heads=queries,
            positions=positions.table,
            partials=partials,
            output=output if is_whole else None,
            workgroups=workgroups,
            sequence_tokens=positions.sequence_tokens,
            kv_heads=heads.kv_count,
            group_size=group_size,
            splits=splits,
            window=window,
            first_position=stretch.start,
            end_position=stretch.stop,
        )
    if is_whole:
        return output
    COMBINE.record(
        recorder,
        groups(count * groups(heads.size, 4), 64),
        label="attention_combine",
        partials=partials,
        output=output,
        queries=count,
        splits=splits,
        head_size=heads.size,
        padded_size=heads.padded_size,
    )
    return output
