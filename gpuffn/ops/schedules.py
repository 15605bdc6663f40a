"""Which shader runs a matrix product, and with what geometry."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from gpuffn import checks
from gpuffn.errors import ArgumentError, ArgumentTypeError
from gpuffn.ops.operands import groups, power_of_two
from gpuffn.runtime.device import Device
from gpuffn.runtime.probes import subgroup_size

VARIANTS = ("vector", "vector_subgroup", "tiled", "software_vector", "software_tiled", "q4k_metal_simd16")
VECTOR_BATCH = 8
"""The most tokens that a vector schedule serves with one reading of the weights."""
_BUSY_INVOCATIONS = 1 << 16  # about what a large GPU needs to hide the latency of its memory
_VECTOR_SHARED_BYTES = 48  # for each invocation


@dataclass(frozen=True)
class Problem:
    tokens: int
    rows: int
    columns: int
    dtypes: tuple[str, ...]
    gated: bool


@dataclass(frozen=True)
class Schedule:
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

    @property
    def group_rows(self) -> int:
        return self.rows * (16 if self.shader == "tiled" else self.workgroup_size // self.lanes)

    @property
    def group_tokens(self) -> int:
        return self.tokens * (16 if self.shader == "tiled" else 1)

    @property
    def constants(self) -> dict[str, int]:
        return {"WORKGROUP_SIZE": self.workgroup_size} | ({"LANES": self.lanes} if self.shader == "vector" else {})


def default_variant(device: Device, tokens: int) -> str:
    if device.software_schedules:
        return "software_vector" if tokens == 1 else "software_tiled"
    if tokens > 2 * VECTOR_BATCH:
        return "tiled"
    return "vector_subgroup" if "subgroup" in device.features else "vector"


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


def variant_schedule(device: Device, problem: Problem, variant: str) -> Schedule:
    rows = 4 if problem.gated else 8
    tokens = min(VECTOR_BATCH, power_of_two(problem.tokens))
    match checks.choice("variant", variant, VARIANTS):
        case "software_vector":
            return Schedule("software", 8, rows, 1)
        case "software_tiled":
            return Schedule("software", 8, rows // 2, max(2, tokens))
        case "tiled":
            return Schedule("tiled", 256, rows, min(8, max(2, power_of_two(groups(problem.tokens, 16)))))
        case "q4k_metal_simd16":
            _require_simd16(device, problem)
            return Schedule("vector", 128, 4, 1, 16, subgroups=True)
        case "vector_subgroup" if "subgroup" not in device.features:
            raise ArgumentError(f"variant 'vector_subgroup' needs the feature 'subgroup', which {device} does not have")
        case _:
            return Schedule("vector", 128, 4, tokens, _lanes(problem, 128), subgroups=variant == "vector_subgroup")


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
    if schedule.shader == "vector" and (lanes < 4 or lanes != power_of_two(lanes) or size % lanes):
        raise ArgumentError(
            "pipeline_constants must make LANES a power of two, at least 4, that divides WORKGROUP_SIZE, "
            f"got {lanes} and {size}"
        )
    return replace(schedule, workgroup_size=size, lanes=lanes)


def choose_schedule(
    device: Device, problem: Problem, variant: str | None = None, constants: Mapping[str, int] | None = None
) -> Schedule:
    schedule = variant_schedule(
        device, problem, default_variant(device, problem.tokens) if variant is None else variant
    )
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
