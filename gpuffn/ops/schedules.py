"""Which shader runs a matrix product, and with what geometry."""

from collections.abc import Mapping
from typing import NamedTuple

from gpuffn import checks
from gpuffn.errors import ArgumentError, ArgumentTypeError
from gpuffn.formats.table import FORMATS
from gpuffn.ops.operands import groups, power_of_two
from gpuffn.runtime.device import Device
from gpuffn.runtime.probes import subgroup_size

VARIANTS = ("vector", "vector_subgroup", "tiled", "software_vector", "software_tiled", "q4k_metal_simd16")
VECTOR_BATCH = 8
"""The most tokens that a vector schedule serves with one reading of the weights."""
_BUSY_INVOCATIONS = 1 << 16  # about what a large GPU needs to hide the latency of its memory
_SHUFFLE_LANES = 8  # one for each quad of a run, in shaders/matmul/registers.wgsl
_VECTOR_SHARED_BYTES = 48  # for each invocation


class Problem(NamedTuple):
    tokens: int
    rows: int
    columns: int
    dtypes: tuple[str, ...]
    gated: bool


class Recipe(NamedTuple):
    """A schedule, less what follows from the problem's size."""

    variant: str
    workgroup_size: int
    rows: int = 0
    """For one invocation of a software schedule, of all the weights together."""
    tokens: int = VECTOR_BATCH
    """The most for one invocation."""

    def __str__(self) -> str:
        rows, tokens = (
            f", {self.rows} rows" * bool(self.rows),
            f", {self.tokens} tokens" * (self.tokens != VECTOR_BATCH),
        )
        return f"{self.variant}, workgroups of {self.workgroup_size}{rows}{tokens}"


class Schedule(NamedTuple):
    shader: str
    """A file of shaders/matmul/."""
    workgroup_size: int
    rows: int
    """Of each weight, for one invocation."""
    tokens: int
    """For one invocation."""
    lanes: int = 1
    """Invocations that share a row."""
    subgroups: bool = False
    byte_unpacking: str = "mantissa"
    span: int = 32
    splits: int = 1
    prefetch: int = 0
    rolled: bool = False
    zorder: bool = False
    copies: int = 1

    @property
    def is_tiled(self) -> bool:
        return self.shader.startswith("tiled")

    @property
    def group_rows(self) -> int:
        return self.rows * self.workgroup_size // self.lanes

    @property
    def group_tokens(self) -> int:
        return self.tokens * (self.lanes if self.is_tiled else 1)

    @property
    def template(self) -> dict[str, object]:
        return self._replace(splits=1)._asdict() | {"size": self.workgroup_size}

    @property
    def constants(self) -> dict[str, int]:
        return {"WORKGROUP_SIZE": self.workgroup_size} | ({"LANES": self.lanes} if self.shader == "vector" else {})


def batch_class(problem: Problem) -> str:
    """Problems of one class share a tuned recipe."""
    batch = "1" if problem.tokens == 1 else "2 to 16" if problem.tokens <= 2 * VECTOR_BATCH else "over 16"
    return f"{'fused FFN' if problem.gated else 'linear'}, B = {batch}"


def _can_shuffle(device: Device) -> bool:
    return (subgroup_size(device) or 0) >= _SHUFFLE_LANES


def default_recipe(device: Device, problem: Problem, variant: str | None = None) -> Recipe:
    if variant is None and device.software_schedules:
        variant = "software_vector" if problem.tokens == 1 else "software_tiled"
    elif variant is None and problem.tokens > 2 * VECTOR_BATCH:
        variant = "tiled"
    elif variant is None:
        variant = "vector_subgroup" if "subgroup" in device.features else "vector"
    if not checks.choice("variant", variant, VARIANTS).startswith("software"):
        return Recipe(variant, 256 if variant == "tiled" else 128)
    if variant == "software_vector" and FORMATS[problem.dtypes[0]].is_float:
        return Recipe(variant, 8, 4)  # their rows are often a multiple of 4 KiB apart, and so evict one another
    if variant == "software_vector" or problem.tokens <= VECTOR_BATCH or not _can_shuffle(device):
        return Recipe(variant, 8, 8)
    is_large = problem.rows * problem.columns >= 1 << 21  # a small matrix would not repay the longer compiling
    return Recipe(variant, 8, 16 if is_large else 8, 16)


def candidates(device: Device, problem: Problem) -> list[Recipe]:
    """What `gpuffn tune` tries. A tuned choice that is not among these is ignored."""
    vectors = ["vector", "vector_subgroup"][: 1 + ("subgroup" in device.features)]
    if device.software_schedules and problem.tokens == 1:
        return [Recipe("software_vector", size, rows) for size in (8, 16) for rows in (8, 16)]
    if device.software_schedules:
        batches = (8, 16) if problem.tokens > VECTOR_BATCH else (8,)
        return [Recipe("software_tiled", 8, rows, tokens) for rows in (4, 8, 16) for tokens in batches]
    if problem.tokens > 2 * VECTOR_BATCH:
        return [Recipe("tiled", 256, tokens=tokens) for tokens in (2, 4, 8)]
    small = [Recipe("tiled", 256), Recipe(vectors[-1], 128, tokens=4)] if problem.tokens > 1 else []
    return [Recipe(variant, size) for variant in vectors for size in (64, 128, 256)] + small


def _tuned_recipe(device: Device, problem: Problem) -> Recipe | None:
    if name := device.adapter_cache.read("tuning").get(batch_class(problem)):
        return next((recipe for recipe in candidates(device, problem) if str(recipe) == name), None)
    return None


def _lanes(problem: Problem, workgroup_size: int) -> int:
    runs = groups(problem.columns, 32)
    lanes = min(32, max(4, power_of_two(runs)))
    while groups(problem.rows, 4) * lanes < _BUSY_INVOCATIONS and 2 * lanes <= min(runs, workgroup_size):
        lanes *= 2
    return lanes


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


def make_schedule(device: Device, problem: Problem, recipe: Recipe) -> Schedule:
    size, weights = recipe.workgroup_size, 2 if problem.gated else 1
    tokens = min(recipe.tokens, power_of_two(problem.tokens))
    match recipe.variant:
        case "software_vector":
            return Schedule("software", size, recipe.rows // weights, 1, subgroups=_can_shuffle(device))
        case "software_tiled":
            return Schedule("software", size, recipe.rows // weights, max(2, tokens), subgroups=_can_shuffle(device))
        case "tiled":
            return Schedule(
                "tiled", size, 8 // weights, min(recipe.tokens, max(2, power_of_two(groups(problem.tokens, 16)))), 16, splits=2
            )
        case "q4k_metal_simd16":
            _require_simd16(device, problem)
            return Schedule("vector", size, 4, 1, 16, subgroups=True)
        case "vector_subgroup" if "subgroup" not in device.features:
            raise ArgumentError(f"variant 'vector_subgroup' needs the feature 'subgroup', which {device} does not have")
        case _:
            return Schedule("vector", size, 4, tokens, _lanes(problem, size), recipe.variant == "vector_subgroup")


def _with_constants(schedule: Schedule, constants: Mapping[str, int]) -> Schedule:
    if not isinstance(constants, Mapping):
        raise ArgumentTypeError(f"pipeline_constants must be a mapping from names to integers, got {constants!r}")
    for name, value in constants.items():
        checks.choice("each name in pipeline_constants", name, schedule.constants)
        checks.integer(f"pipeline_constants[{name!r}]", value)
    size = int(constants.get("WORKGROUP_SIZE", schedule.workgroup_size))
    lanes = int(constants.get("LANES", min(schedule.lanes, size)))
    if schedule.shader == "tiled" and size != 256:
        raise ArgumentError(f"pipeline_constants must leave WORKGROUP_SIZE at 256 for the tiled schedule, got {size}")
    if schedule.shader == "software" and size % _SHUFFLE_LANES:
        schedule = schedule._replace(subgroups=False)
    if schedule.shader == "vector" and (lanes < 4 or lanes != power_of_two(lanes) or size % lanes):
        raise ArgumentError(
            "pipeline_constants must make LANES a power of two, at least 4, that divides WORKGROUP_SIZE, "
            f"got {lanes} and {size}"
        )
    return schedule._replace(workgroup_size=size, lanes=lanes)


def choose_schedule(
    device: Device, problem: Problem, variant: str | None = None, constants: Mapping[str, int] | None = None
) -> Schedule:
    tuned = _tuned_recipe(device, problem) if variant is None and constants is None else None
    schedule = make_schedule(device, problem, tuned or default_recipe(device, problem, variant))
    if constants is None:
        return schedule
    schedule = _with_constants(schedule, constants)
    if variant == "q4k_metal_simd16" and schedule.lanes != 16:
        raise ArgumentError(f"pipeline_constants must leave LANES at 16 for {variant!r}, got {schedule.lanes}")
    largest = min(device.limits["max-compute-invocations-per-workgroup"], device.limits["max-compute-workgroup-size-x"])
    if schedule.shader == "vector":
        largest = min(largest, device.limits["max-compute-workgroup-storage-size"] // _VECTOR_SHARED_BYTES)
    checks.integer("pipeline_constants['WORKGROUP_SIZE']", schedule.workgroup_size, 1, largest)
    return schedule
