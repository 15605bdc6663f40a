"""The schedules of `precision="fast"`, which round the activations: for matrix units, and for 8-bit dot products."""

from collections.abc import Iterable

from gpuffn.errors import ArgumentError
from gpuffn.formats.format import RUN
from gpuffn.formats.table import FORMATS
from gpuffn.kernels.families import family_of
from gpuffn.kernels.operands import groups, power_of_two
from gpuffn.kernels.problem import TILE_BYTES, Problem, Schedule, least_wasteful_tile
from gpuffn.kernels.stages import Stage
from gpuffn.runtime.device import Device

PRECISE_TOKENS = 16
"""A step of up to this many tokens, such as a sequence with its drafts, keeps 16 bits outside the prompt stage."""
_FLOAT_TOKENS = 4  # up to here, reading the weights takes longer than multiplying in f32
_INT8_TILE_TOKENS = 32  # from here on, an 8-bit tile is full enough
_MOST_INTEGER_SPAN = 32  # runs, of which 12 tokens of 16 bits take 31 KiB of workgroup memory
_MATRIX_ROWS = 128
_ROOMY_MATRIX_BYTES = 48 << 10  # a tile of 128 tokens takes 36 KiB with two runs
# The rows and the tokens of one invocation, the most efficient first. A workgroup has 16 × 16 invocations.
_INT8_SHARES = ((8, 4), (4, 4), (8, 2), (4, 2), (8, 1), (2, 2), (4, 1), (2, 1))


def matrix_schedule(device: Device, problem: Problem) -> Schedule:
    units = device.capabilities.matrix_units
    if not units:
        raise ArgumentError(
            f"variant 'matrix' needs matrix units, which only Dawn reaches, and {device} has none "
            f"through {device.info.webgpu}"
        )
    family = family_of(device)
    sizes = tuple(size for size in (16, 32, 64, 128) if size <= family.matrix_tokens)
    if problem.expert_tokens is None:
        tokens = least_wasteful_tile(problem.tokens, sizes)
    else:  # half of the experts get more than the mean
        tokens = next((size for size in sizes if size > problem.expert_tokens), sizes[-1])
    subgroups = min(256 // units.lanes, (min(tokens, 32) // units.m) * (_MATRIX_ROWS // units.n))
    lacks_memory = tokens == 128 and device.capabilities.workgroup_bytes < _ROOMY_MATRIX_BYTES
    lacks_registers = tokens >= 64 and units.lanes < 16  # an Arc A770 keeps an address for each value of a fragment
    schedule = Schedule(
        "matrix",
        subgroups * units.lanes,
        _MATRIX_ROWS // (1 + problem.gated),
        tokens,
        family.byte_unpacking,
        sums_squares=True,
        span=1 if lacks_memory or lacks_registers else 2,
        activations="f16",
        matrix_units=units,
        transposed=problem.transposed,
    )
    return schedule.split_to_fill(problem, family.busy_workgroups)


def _tiled_int8_schedule(device: Device, problem: Problem) -> Schedule:
    """A split sum would change with the number of tokens, so it fills the GPU with smaller tiles instead."""
    family = family_of(device)
    most_tokens = least_wasteful_tile(problem.tokens, (16, 32, 64))
    schedules = [
        Schedule(
            "tiled_int8",
            256,
            rows // (1 + problem.gated),
            tokens,
            family.byte_unpacking,
            lanes=16,
            sums_squares=True,
            activations="int8",
        )
        for rows, tokens in _INT8_SHARES
        if 16 * tokens <= most_tokens
    ]
    return next((each for each in schedules if each.tiles(problem) >= family.busy_workgroups), schedules[-1])


def _vector_integers_schedule(device: Device, problem: Problem, activations: str) -> Schedule:
    family = family_of(device)
    schedule = Schedule(
        "vector_integers",
        256,
        4 // (1 + problem.gated),
        family.integer_tokens,
        family.byte_unpacking,
        lanes=8,
        sums_squares=True,
        span=16,
        activations=activations,
    )
    if problem.expert_tokens is not None:
        return schedule  # its lanes decide the order of a sum, which must not change with the step
    most_lanes = min(_MOST_INTEGER_SPAN, power_of_two(groups(problem.columns, RUN)))
    while schedule.lanes < most_lanes and schedule.tiles(problem) < family.busy_workgroups:
        lanes = 2 * schedule.lanes
        schedule = schedule._replace(lanes=lanes, span=lanes)  # each lane needs a run of the span
    return schedule


def _multiplies_bytes(device: Device) -> bool:
    capabilities = device.capabilities
    return family_of(device).cooperative and capabilities.packed_dot and capabilities.workgroup_bytes >= TILE_BYTES


def rounds_prompts_to_bytes(device: Device, dtypes: Iterable[str]) -> bool:
    """Whether a fast model with weights of these dtypes needs its steps divided into stages."""
    has_integers = any(FORMATS[dtype].suits_int8 for dtype in dtypes)
    return has_integers and _multiplies_bytes(device) and not device.capabilities.prefers_matrices


def _integer_schedule(device: Device, problem: Problem) -> Schedule | None:
    is_routed = problem.expert_tokens is not None
    tokens = problem.tokens if problem.expert_tokens is None else problem.expert_tokens
    needs_16_bits = problem.stage is Stage.ANSWER or problem.tokens <= PRECISE_TOKENS
    if problem.stage is Stage.PROMPT and is_routed:
        return _vector_integers_schedule(device, problem, "int8")
    if problem.stage is Stage.PROMPT:
        return _tiled_int8_schedule(device, problem)
    if tokens <= _FLOAT_TOKENS:
        return None
    if needs_16_bits:  # a small product would not repay the dispatch that rounds its activations
        return _vector_integers_schedule(device, problem, "int16") if problem.is_large else None
    if is_routed or (tokens < _INT8_TILE_TOKENS and problem.is_large):
        return _vector_integers_schedule(device, problem, "int8")
    return _tiled_int8_schedule(device, problem)


def fast_schedule(device: Device, problem: Problem) -> Schedule | None:
    """None where rounding would gain nothing."""
    has_tiles = problem.tokens > PRECISE_TOKENS and (problem.expert_tokens is None or problem.expert_tokens > 1)
    if device.capabilities.prefers_matrices and has_tiles and problem.stage is not Stage.PROMPT:
        return matrix_schedule(device, problem)
    has_integers = all(FORMATS[dtype].suits_int8 for dtype in problem.dtypes)
    if has_integers and _multiplies_bytes(device) and not problem.transposed:
        return _integer_schedule(device, problem)
    return None
