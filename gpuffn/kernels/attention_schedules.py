"""How attention over the cache divides its queries and its positions among workgroups and dispatches."""

from typing import NamedTuple

from gpuffn.kernels.families import family_of
from gpuffn.kernels.fast_schedules import PRECISE_TOKENS
from gpuffn.kernels.kv_cache import Heads
from gpuffn.kernels.operands import chunks, groups, power_of_two
from gpuffn.kernels.positions import Positions
from gpuffn.kernels.stages import STEP_TOKENS, Stage, current_stage
from gpuffn.runtime.adapter_info import MatrixUnits
from gpuffn.runtime.device import Device

SHORT_CONTEXT = 128
"""Up to here the positions are not split."""
NARROW_CONTEXT = 1024
"""Up to here a decode step waits more than it reads, so its workgroups take the fewest queries."""
PROMPT_SEGMENT = 2048
"""In the prompt stage, a sum over positions is cut at the multiples of this, whatever the step."""
_PASS_POSITIONS = 1 << 14  # the most that one invocation walks, well under the drivers' loop cap
_MAX_SPLITS = 32
_LEAST_SHARE = 64
_SPLIT_TOKENS = 128
_TILE_SIZE = 128  # this and the next are as in shaders/attention/tiled.wgsl
_MAX_TILE_QUERIES = 32
_MATRIX_KEYS = 64  # as in shaders/attention/matrix.wgsl
_PREFILL_KEYS = {"f16": 3, "q8_0": 2}  # as many as fit the registers


class Schedule(NamedTuple):
    shader: str
    queries: int
    """For one workgroup."""
    keys: int
    """That one invocation scores at a time."""
    splits: int
    least_share: int = _LEAST_SHARE
    """The positions of one split."""
    matrix_units: MatrixUnits | None = None
    always_combines: bool = False
    """It leaves partial results even with one split, so that there is one shader less to compile and to check."""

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
    if positions.looks_ahead:
        span += positions.tokens.shape[0]
    return min(positions.length, (heads.window or positions.length) + span)


def _affordable_positions(device: Device, heads: Heads, tokens: int) -> int:
    return max(1, min(_PASS_POSITIONS, device.work_budget // (2 * tokens * heads.count * heads.size)))


def _fitting_splits(device: Device, heads: Heads, tokens: int) -> int:
    return device.span_bytes // (4 * tokens * heads.count * (heads.padded_size + 4))


def _prompt_segments(device: Device, positions: Positions, heads: Heads) -> tuple[int, int]:
    """Their length, and how many a dispatch takes: all of them side by side if the tokens are few, and otherwise one."""
    length = _affordable_positions(device, heads, STEP_TOKENS)
    if heads.window:  # a window starts anywhere, so it stays whole
        return length, 1
    length = min(length, PROMPT_SEGMENT)
    tokens = positions.tokens.shape[0]
    count = groups(positions.length, length)
    return length, count if count <= min(STEP_TOKENS // tokens, _fitting_splits(device, heads, tokens)) else 1


def attention_passes(device: Device, positions: Positions, heads: Heads) -> list[tuple[int, int, int]]:
    """(first, count) of the visible positions, and the part of the cache, for each dispatch. There is usually one."""
    if current_stage() is Stage.PROMPT:
        length, together = _prompt_segments(device, positions, heads)
        step = length * together
    else:
        step = _affordable_positions(device, heads, positions.tokens.shape[0])
    parts = positions.block_tables[heads.window].parts
    return [(*stretch, part) for stretch in chunks(_seen(positions, heads), step) for part in parts]


def most_splits(device: Device, positions: Positions, heads: Heads) -> int:
    """A few queries cannot fill a device, so the positions are shared out as well."""
    if current_stage() is Stage.PROMPT:
        return _prompt_segments(device, positions, heads)[1]
    tokens = positions.tokens.shape[0]
    seen = _seen(positions, heads)
    most = min(_MAX_SPLITS, groups(seen, _LEAST_SHARE), _SPLIT_TOKENS // tokens, _fitting_splits(device, heads, tokens))
    return max(1, most) if seen > SHORT_CONTEXT else 1


def takes_matrix_units(device: Device, positions: Positions, heads: Heads, precision: str) -> bool:
    is_prefill = not positions.is_decode and positions.tokens.shape[0] > PRECISE_TOKENS
    has_memory = heads.padded_size <= 256 or device.capabilities.workgroup_bytes > 32 << 10
    fits = has_memory and heads.padded_size <= family_of(device).matrix_head_size
    return is_prefill and fits and precision == "fast" and bool(device.capabilities.prefers_matrices)


def choose_schedule(device: Device, positions: Positions, heads: Heads, dtype: str, precision: str) -> Schedule:
    splits = most_splits(device, positions, heads)
    seen = _seen(positions, heads)
    if takes_matrix_units(device, positions, heads, precision):
        queries = _MAX_TILE_QUERIES if heads.padded_size <= 128 else 16  # as many as fit the workgroup's memory
        return Schedule("matrix", queries, 1, splits, matrix_units=device.capabilities.matrix_units)
    if not family_of(device).cooperative:
        is_long = positions.is_decode and seen > 2 * SHORT_CONTEXT
        return Schedule("software", 8, 1, min(splits, 2) if is_long else 1, least_share=16)
    # A band is four queries. It needs a lane for every eight dimensions, and workgroup memory for the queries.
    room = _TILE_SIZE if device.capabilities.workgroup_bytes >= 32 << 10 else _TILE_SIZE // 4
    most = max(1, min(_MAX_TILE_QUERIES // 4, room // power_of_two(heads.padded_size // 8)))
    if positions.is_decode:
        bands = 1 if seen <= NARROW_CONTEXT else min(most, power_of_two(groups(heads.count // heads.kv_count, 4)))
        return Schedule("tiled", 4 * bands, 1, splits, always_combines=bands > 1)
    share = _prompt_segments(device, positions, heads)[0] if current_stage() is Stage.PROMPT else _LEAST_SHARE
    return Schedule("tiled", 4 * most, min(_PREFILL_KEYS[dtype], max(1, most // 2)), splits, share)
