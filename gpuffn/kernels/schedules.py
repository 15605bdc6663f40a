"""Which shader runs a matrix product, and with what geometry."""

from collections.abc import Mapping
from typing import NamedTuple

from gpuffn import checks
from gpuffn.errors import ArgumentError, ArgumentTypeError
from gpuffn.formats.format import RUN
from gpuffn.formats.table import FORMATS
from gpuffn.kernels.families import family_of
from gpuffn.kernels.fast_schedules import fast_schedule, matrix_schedule
from gpuffn.kernels.operands import groups, power_of_two
from gpuffn.kernels.problem import TILE_BYTES, VECTOR_BATCH, Problem, Schedule, least_wasteful_tile
from gpuffn.kernels.stages import STEP_TOKENS, Stage
from gpuffn.runtime.device import Device
from gpuffn.runtime.probes import subgroup_size

VARIANTS = ("vector", "vector_subgroup", "tiled", "matrix", "software_vector", "software_tiled", "q4k_metal_simd16")
_SHUFFLE_LANES = 8  # one for each quad of a run, in shaders/matmul/registers.wgsl
_EXCHANGE_BYTES = 48  # of workgroup memory, for each invocation of the vector schedule
_MOST_EXPERT_TOKENS = 64  # in one tile


class Recipe(NamedTuple):
    """A schedule, less what follows from the problem's size."""

    variant: str
    workgroup_size: int
    rows: int
    """For one invocation, of all the weights together."""
    tokens: int
    """The most for one workgroup."""
    byte_unpacking: str

    def __str__(self) -> str:
        return f"{self.variant} of {self.workgroup_size}, {self.rows} rows, {self.tokens} tokens, {self.byte_unpacking}"


def problem_class(problem: Problem) -> str:
    """Large problems of one class share a tuned recipe."""
    format = FORMATS[problem.dtypes[0]]
    dtype = "floats" if format.is_float else "5 to 8 bits" if format.bits > 5 else "2 to 4 bits"
    shape = "fused FFN" if problem.gated else "widening" if problem.rows > problem.columns else "narrowing"
    batch = "1" if problem.tokens == 1 else "2 to 16" if problem.tokens <= 2 * VECTOR_BATCH else "over 16"
    return f"{shape}, {dtype}, B = {batch}"


def can_shuffle(device: Device) -> bool:
    return device.capabilities.subgroups and (subgroup_size(device) or 0) >= _SHUFFLE_LANES


def _default_variant(device: Device, problem: Problem) -> str:
    if not family_of(device).cooperative:
        return "software_vector" if problem.tokens == 1 else "software_tiled"
    if problem.tokens > 2 * VECTOR_BATCH:
        return "tiled"
    return "vector_subgroup" if device.capabilities.subgroups else "vector"


def default_recipe(device: Device, problem: Problem, variant: str | None = None) -> Recipe:
    variant = _default_variant(device, problem) if variant is None else checks.choice("variant", variant, VARIANTS)
    family = family_of(device)
    unpacking = family.byte_unpacking
    is_f32 = "f32" in problem.dtypes  # one run of those takes 32 registers
    if variant == "tiled":
        tokens = 64 if is_f32 else family.tile_tokens
        return Recipe(variant, 256 if _tile_tokens(problem, 128) >= 64 else 128, 8, tokens, unpacking)
    if not variant.startswith("software"):
        return Recipe(variant, 256, 2 if is_f32 else 4, family.vector_tokens, unpacking)
    if variant == "software_vector":
        # Rows of floats are often a multiple of 4 KiB apart, and so evict one another.
        return Recipe(variant, 8, 4 if FORMATS[problem.dtypes[0]].is_float else 8, 1, unpacking)
    if problem.tokens <= VECTOR_BATCH or not can_shuffle(device):
        return Recipe(variant, 8, 8, 8, unpacking)
    return Recipe(variant, 8, 16 if problem.is_large else 8, 16, unpacking)  # a small one would not repay the compiling


def candidates(device: Device, problem: Problem) -> list[Recipe]:
    """What `gpuffn tune` tries: the default, and changes to it. A tuned choice that is not among these is ignored."""
    usual = default_recipe(device, problem)
    if usual.variant == "software_vector":
        others = [usual._replace(workgroup_size=size, rows=rows) for size in (8, 16) for rows in (8, 16)]
    elif usual.variant == "software_tiled":
        batches = (8, 16) if problem.tokens > VECTOR_BATCH else (8,)
        others = [usual._replace(rows=rows, tokens=tokens) for rows in (4, 8, 16) for tokens in batches]
    elif usual.variant == "tiled":
        others = [
            usual._replace(workgroup_size=size, tokens=tokens) for size, tokens in ((256, 128), (256, 64), (128, 64))
        ]
    else:
        others = [usual._replace(workgroup_size=size, rows=rows) for size in (128, 256) for rows in (2, 4)]
        if problem.tokens > 1:
            others += [*(usual._replace(tokens=tokens) for tokens in (4, 8)), default_recipe(device, problem, "tiled")]
        if not FORMATS[problem.dtypes[0]].is_float:
            others += [usual._replace(byte_unpacking=way) for way in ("convert", "half", "mantissa")]
    return list(dict.fromkeys([usual, *others]))


def _tuned_recipe(device: Device, problem: Problem) -> Recipe | None:
    choices = device.adapter_cache.read("tuning") if device.capabilities.tuned and problem.is_large else None
    if choices and (name := choices.get(problem_class(problem))):
        return next((recipe for recipe in candidates(device, problem) if str(recipe) == name), None)
    return None


def _require_simd16(device: Device, problem: Problem) -> None:
    if problem.tokens > 1 or set(problem.dtypes) != {"q4_k"}:
        raise ArgumentError(
            "variant 'q4k_metal_simd16' needs a batch of 1 and q4_k weights, "
            f"got a batch of {problem.tokens} and {' and '.join(problem.dtypes)}"
        )
    size = subgroup_size(device)
    if not size or size % 16:
        raise ArgumentError(
            f"variant 'q4k_metal_simd16' needs a subgroup size that is a multiple of 16, got {size or 'no subgroups'} "
            f"on {device.info.name}"
        )


def _software_schedule(device: Device, problem: Problem, recipe: Recipe) -> Schedule:
    size, tokens = recipe.workgroup_size, min(recipe.tokens, max(2, power_of_two(problem.tokens)))
    return Schedule(
        "software",
        size,
        recipe.rows // (1 + problem.gated),
        tokens,
        recipe.byte_unpacking,
        subgroups=can_shuffle(device) and size % _SHUFFLE_LANES == 0,
        sums_squares=problem.tokens <= VECTOR_BATCH,
    )


def _vector_schedule(device: Device, problem: Problem, recipe: Recipe) -> Schedule:
    if recipe.variant == "q4k_metal_simd16":
        _require_simd16(device, problem)
    elif recipe.variant == "vector_subgroup" and "subgroup" not in device.features:
        raise ArgumentError(f"variant 'vector_subgroup' needs the feature 'subgroup', which {device} does not have")
    size, rows, family = recipe.workgroup_size, recipe.rows // (1 + problem.gated), family_of(device)
    tokens, runs = min(recipe.tokens, power_of_two(problem.tokens)), groups(problem.columns, RUN)
    span = min(128, power_of_two(min(TILE_BYTES, device.capabilities.workgroup_bytes) // (4 * RUN * tokens) + 1) // 2)
    lanes, most = 4, min(size & -size, span, power_of_two(runs))
    while lanes < most and (lanes < 32 or problem.rows * lanes // (rows * size) < family.busy_workgroups):
        lanes *= 2
    lanes = 16 if recipe.variant == "q4k_metal_simd16" else lanes
    subgroups = recipe.variant != "vector"
    return Schedule("vector", size, rows, tokens, recipe.byte_unpacking, lanes, subgroups, sums_squares=True, span=span)


def _tile_tokens(problem: Problem, most: int) -> int:
    return least_wasteful_tile(problem.tokens, tuple(size for size in (32, 64, 128) if size <= most))


def _tiled_schedule(device: Device, problem: Problem, recipe: Recipe) -> Schedule:
    size = recipe.workgroup_size
    widest = 128 if device.capabilities.workgroup_bytes >= TILE_BYTES else 64
    lanes = 8 * size // widest
    tokens = _tile_tokens(problem, min(recipe.tokens, 8 * lanes, widest))
    rows = 8 // (1 + problem.gated)
    schedule = Schedule(
        "tiled", size, rows, tokens // lanes, recipe.byte_unpacking, lanes, transposed=problem.transposed
    )
    return schedule.split_to_fill(problem, family_of(device).busy_workgroups)


def _prompt_schedule(device: Device, problem: Problem) -> Schedule:
    """A tile of any size adds up in one order, so only the splits must be those of every other step."""
    own, longest = (
        _tiled_schedule(device, each, default_recipe(device, each, "tiled"))
        for each in (problem, problem._replace(tokens=STEP_TOKENS))
    )
    fitting = device.span_bytes // (4 * STEP_TOKENS * problem.rows * (1 + problem.gated))
    return own._replace(splits=max(1, min(longest.splits, fitting)))


def make_schedule(device: Device, problem: Problem, recipe: Recipe) -> Schedule:
    if recipe.variant == "matrix":
        return matrix_schedule(device, problem)
    if recipe.variant.startswith("software"):
        return _software_schedule(device, problem, recipe)
    return (_tiled_schedule if recipe.variant == "tiled" else _vector_schedule)(device, problem, recipe)


def _with_constants(device: Device, problem: Problem, recipe: Recipe, constants: Mapping[str, int]) -> Schedule:
    if not isinstance(constants, Mapping):
        raise ArgumentTypeError(f"pipeline_constants must be a mapping from names to integers, got {constants!r}")
    usual = make_schedule(device, problem, recipe)
    if constants and not usual.constants:
        raise ArgumentError(f"pipeline_constants must be empty for the variant {recipe.variant!r}, got {constants}")
    for name, value in constants.items():
        checks.choice("each name in pipeline_constants", name, usual.constants)
        checks.integer(f"pipeline_constants[{name!r}]", value)
    largest = min(device.limits["max-compute-invocations-per-workgroup"], device.limits["max-compute-workgroup-size-x"])
    if usual.shader == "vector":
        largest = min(largest, device.capabilities.workgroup_bytes // _EXCHANGE_BYTES)
    size = constants.get("WORKGROUP_SIZE", recipe.workgroup_size)
    size = checks.integer("pipeline_constants['WORKGROUP_SIZE']", size, 1, largest)
    if recipe.variant == "tiled" and size not in (128, 256):
        raise ArgumentError(
            f"pipeline_constants must make WORKGROUP_SIZE 128 or 256 for the tiled schedule, got {size}"
        )
    schedule = make_schedule(device, problem, recipe._replace(workgroup_size=size))
    if schedule.shader != "vector":
        return schedule
    lanes = int(constants.get("LANES", schedule.lanes))
    if lanes < 4 or lanes != power_of_two(lanes) or size % lanes:
        raise ArgumentError(
            "pipeline_constants must make LANES a power of two, at least 4, that divides WORKGROUP_SIZE, "
            f"got {lanes} and {size}"
        )
    if recipe.variant == "q4k_metal_simd16" and lanes != 16:
        raise ArgumentError(f"pipeline_constants must leave LANES at 16 for 'q4k_metal_simd16', got {lanes}")
    return schedule._replace(lanes=lanes)


def choose_schedule(
    device: Device, problem: Problem, variant: str | None = None, constants: Mapping[str, int] | None = None
) -> Schedule:
    if constants is not None:
        return _with_constants(device, problem, default_recipe(device, problem, variant), constants)
    if variant is not None:
        return make_schedule(device, problem, default_recipe(device, problem, variant))
    if problem.precision == "fast" and (fast := fast_schedule(device, problem)):
        return fast
    if problem.expert_tokens is not None:
        problem = problem._replace(tokens=min(_MOST_EXPERT_TOKENS, power_of_two(problem.expert_tokens)))
    if problem.transposed:
        return _tiled_schedule(device, problem, default_recipe(device, problem, "tiled"))
    if problem.stage is Stage.PROMPT and family_of(device).cooperative:
        return _prompt_schedule(device, problem)
    return make_schedule(device, problem, _tuned_recipe(device, problem) or default_recipe(device, problem))
