"""A matrix product as the choice of a schedule sees it, and the schedule that is chosen."""

from collections.abc import Mapping
from typing import NamedTuple

from gpuffn.formats.format import RUN
from gpuffn.kernels.operands import groups
from gpuffn.kernels.stages import Stage
from gpuffn.runtime.adapter_info import MatrixUnits

PRECISIONS = ("exact", "fast")
VECTOR_BATCH = 8
"""The most tokens that the vector schedule in floats serves with one reading of the weights."""
TILE_BYTES = 32 << 10
"""The most workgroup memory that a schedule usually takes, so that several workgroups fit a core."""
_LEAST_SPLIT_RUNS = 8
_LARGE = 1 << 21


class Problem(NamedTuple):
    tokens: int
    rows: int
    columns: int
    dtypes: tuple[str, ...]
    gated: bool
    precision: str = "exact"
    stage: Stage = Stage.ANY
    expert_tokens: int | None = None
    """Where the weights are experts, the mean number of the tokens that go to each."""
    transposed: bool = False
    """The weight is stored as [columns, rows], as a gradient meets it."""

    @property
    def is_large(self) -> bool:
        return self.rows * self.columns >= _LARGE


class Schedule(NamedTuple):
    shader: str
    """A file of shaders/matmul/."""
    workgroup_size: int
    rows: int
    """Of each weight, for one invocation. In the matrix schedule it is for the whole workgroup."""
    tokens: int
    """Likewise."""
    byte_unpacking: str
    lanes: int = 1
    """Invocations that share a row: each has other columns of it, or in a tiled schedule other tokens."""
    subgroups: bool = False
    sums_squares: bool = False
    """It works out a norm's factor itself, and needs no dispatch before it for that."""
    span: int = 0
    """The runs of activations that a vector or matrix schedule holds in workgroup memory."""
    splits: int = 1
    """Workgroups that share each sum."""
    activations: str = "f32"
    """What the activations are rounded to before the product: "f16", "int16" or "int8"."""
    matrix_units: MatrixUnits | None = None
    transposed: bool = False

    def __str__(self) -> str:
        flags = {
            "subgroups": self.subgroups,
            "squares": self.sums_squares,
            "split": self.splits > 1,
            "transposed": self.transposed,
            f"{self.activations} activations, span of {self.span}": self.activations != "f32",
        }
        geometry = f"{self.shader} of {self.workgroup_size}, {self.lanes} lanes, {self.rows} × {self.tokens}"
        return ", ".join([geometry, self.byte_unpacking, *(name for name, is_on in flags.items() if is_on)])

    @property
    def group_rows(self) -> int:
        return self.rows if self.matrix_units else self.rows * self.workgroup_size // self.lanes

    @property
    def group_tokens(self) -> int:
        return self.tokens * (self.lanes if self.shader.startswith("tiled") else 1)

    @property
    def constants(self) -> dict[str, int]:
        """The WGSL overrides. The schedules for rounded activations have their geometry in their text."""
        if self.activations != "f32":
            return {}
        return {"WORKGROUP_SIZE": self.workgroup_size} | ({"LANES": self.lanes} if self.shader == "vector" else {})

    @property
    def template(self) -> Mapping[str, object]:
        names = "lanes", "rows", "tokens", "span", "subgroups", "byte_unpacking", "activations", "transposed"
        return {"size": self.workgroup_size, "units": self.matrix_units} | {name: getattr(self, name) for name in names}

    def tiles(self, problem: Problem) -> int:
        """Its workgroups, before any split."""
        return groups(problem.tokens, self.group_tokens) * groups(problem.rows, self.group_rows)

    def split_to_fill(self, problem: Problem, workgroups: int) -> "Schedule":
        """With its sums split until it has that many workgroups, as far as they are long enough."""
        most = problem.columns // (RUN * _LEAST_SPLIT_RUNS)
        return self._replace(splits=max(1, min(most, groups(workgroups, max(1, self.tiles(problem))))))


def least_wasteful_tile(tokens: int, sizes: tuple[int, ...]) -> int:
    """Decoding a tile's weights costs about as much as 24 more tokens would."""
    return min(sizes, key=lambda size: groups(tokens, size) * (size + 24))
