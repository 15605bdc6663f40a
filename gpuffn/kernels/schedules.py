"""Which shader runs a matrix product, and with what geometry."""

from collections.abc import Mapping
from typing import NamedTuple

from gpuffn import checks
from gpuffn.errors import ArgumentError, ArgumentTypeError
from gpuffn.formats.format import RUN
from gpuffn.formats.table import FORMATS
from gpuffn.kernels.families import family_of
from gpuffn.kernels.operands import groups, power_of_two
from gpuffn.runtime.device import Device
from gpuffn.runtime.probes import subgroup_size

VARIANTS = ("vector", "vector_subgroup", "tiled", "software_vector", "software_tiled", "q4k_metal_simd16")
PRECISIONS = ("exact", "fast")
VECTOR_BATCH = 8
"""The most tokens that a vector schedule serves with one reading of the weights."""
_SHUFFLE_LANES = 8  # one for each quad of a run, in shaders/matmul/registers.wgsl
_EXCHANGE_BYTES = 48  # of workgroup memory, for each invocation of the vector schedule
_TILE_BYTES = 32 << 10  # the most workgroup memory that a schedule takes, so that several workgroups fit a core
_LEAST_SPLIT_RUNS = 8
_LARGE = 1 << 21


class Problem(NamedTuple):
    tokens: int
    rows: int
    columns: int
    dtypes: tuple[str, ...]
    gated: bool
    precision: str = "exact"

    @property
    def is_large(self) -> bool:
        return self.rows * self.columns >= _LARGE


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


class Schedule(NamedTuple):
    shader: str
    """A file of shaders/matmul/."""
    workgroup_size: int
    rows: int
    """Of each weight, for one invocation."""
    tokens: int
    """For one invocation."""
    byte_unpacking: str
    lanes: int = 1
    """Invocations that share a row: each has other columns of it, or in a tiled schedule other tokens."""
    subgroups: bool = False
    sums_squares: bool = False
    """It works out a norm's factor itself, and needs no dispatch before it for that."""
    span: int = 0
    """The runs of activations that the vector schedule holds in workgroup memory."""
    splits: int = 1
    """Workgroups of a tiled schedule that share each sum."""

    def __str__(self) -> str:
        flags = {"subgroups": self.subgroups, "squares": self.sums_squares, "split": self.splits > 1}
        geometry = f"{self.shader} of {self.workgroup_size}, {self.lanes} lanes, {self.rows} × {self.tokens}"
        return ", ".join([geometry, self.byte_unpacking, *(name for name, is_on in flags.items() if is_on)])

    @property
    def group_rows(self) -> int:
        return self.rows * self.workgroup_size // self.lanes

    @property
    def group_tokens(self) -> int:
        return self.tokens * (self.lanes if self.shader.startswith("tiled") else 1)

    @property
    def constants(self) -> dict[str, int]:
        return {"WORKGROUP_SIZE": self.workgroup_size} | ({"LANES": self.lanes} if self.shader == "vector" else {})

    @property
    def template(self) -> Mapping[str, object]:
        geometry = {"size": self.workgroup_size, "lanes": self.lanes, "rows": self.rows, "tokens": self.tokens}
        return geometry | {"span": self.span, "subgroups": self.subgroups, "byte_unpacking": self.byte_unpacking}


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
    span = min(128, power_of_two(min(_TILE_BYTES, device.capabilities.workgroup_bytes) // (4 * RUN * tokens) + 1) // 2)
    lanes, most = 4, min(size & -size, span, power_of_two(runs))
    while lanes < most and (lanes < 32 or problem.rows * lanes // (rows * size) < family.busy_workgroups):
        lanes *= 2
    lanes = 16 if recipe.variant == "q4k_metal_simd16" else lanes
    subgroups = recipe.variant != "vector"
    return Schedule("vector", size, rows, tokens, recipe.byte_unpacking, lanes, subgroups, sums_squares=True, span=span)


def _tile_tokens(problem: Problem, most: int) -> int:
    """The tile that wastes least. Decoding its weights costs about as much as 24 more tokens would."""
    sizes = [size for size in (32, 64, 128) if size <= most]
    return min(sizes, key=lambda size: groups(problem.tokens, size) * (size + 24))


def _tiled_schedule(device: Device, problem: Problem, recipe: Recipe) -> Schedule:
    capabilities, size, family = device.capabilities, recipe.workgroup_size, family_of(device)
    roomy = capabilities.workgroup_bytes >= _TILE_BYTES
    int8 = problem.precision == "fast" and capabilities.packed_dot and roomy
    int8 = int8 and all(FORMATS[dtype].suits_int8 for dtype in problem.dtypes)
    lanes = 8 * size // (128 if roomy else 64)
    tokens = _tile_tokens(problem, min(recipe.tokens, (4 if int8 else 8) * lanes, 128 if roomy else 64))
    shader, rows = "tiled_int8" if int8 else "tiled", 8 // (1 + problem.gated)
    schedule = Schedule(shader, size, rows, tokens // lanes, recipe.byte_unpacking, lanes)
    tiles = max(1, groups(problem.tokens, tokens) * groups(problem.rows, schedule.group_rows))
    most = problem.columns // (RUN * _LEAST_SPLIT_RUNS)
    return schedule._replace(splits=max(1, min(most, groups(family.busy_workgroups, tiles))))


def make_schedule(device: Device, problem: Problem, recipe: Recipe) -> Schedule:
    if recipe.variant.startswith("software"):
        return _software_schedule(device, problem, recipe)
    return (_tiled_schedule if recipe.variant == "tiled" else _vector_schedule)(device, problem, recipe)


def _with_constants(device: Device, problem: Problem, recipe: Recipe, constants: Mapping[str, int]) -> Schedule:
    if not isinstance(constants, Mapping):
        raise ArgumentTypeError(f"pipeline_constants must be a mapping from names to integers, got {constants!r}")
    usual = make_schedule(device, problem, recipe)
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
    tuned = _tuned_recipe(device, problem) if variant is None else None
    return make_schedule(device, problem, tuned or default_recipe(device, problem, variant))
