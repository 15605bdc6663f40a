"""What a device can do, as far as the choice of a schedule goes."""

from collections.abc import Mapping
from contextvars import ContextVar
from typing import NamedTuple

from gpuffn.runtime.adapter_info import VENDORS, AdapterInfo, MatrixUnits
from gpuffn.runtime.backends.dawn import MATRIX_FEATURES
from gpuffn.runtime.block import Block

_MATRIX_WORKGROUP_BYTES = 32 << 10  # the tiles of the schedules for matrix units need this much


class Capabilities(NamedTuple):
    family: str
    """A row of the table in kernels/families.py."""
    workgroup_bytes: int
    subgroups: bool = False
    packed_dot: bool = False
    """`dot4I8Packed` is an instruction, and is not emulated."""
    tuned: bool = False
    """The choices of `gpuffn tune` apply."""
    matrix_units: MatrixUnits | None = None
    prefers_matrices: bool | None = None
    """Whether fast products use the matrix units. It is None until kernels/matrix_choice.py has decided."""

    def plainest(self, software: bool) -> "Capabilities":
        """The capabilities that choose the least demanding schedules, a software adapter's or a GPU's. Both run anywhere."""
        return Capabilities("software" if software else "generic", self.workgroup_bytes)


def detect(info: AdapterInfo, features: frozenset[str], limits: Mapping[str, int]) -> Capabilities:
    subgroups = "subgroup" in features
    # Of Direct3D's two compilers only the newer has the instruction, and only that one has subgroups.
    packed_dot = not info.is_software and (info.backend == "Vulkan" or (info.backend == "D3D12" and subgroups))
    family = "software" if info.is_software else VENDORS.get(info.vendor_id, "generic")
    workgroup_bytes = limits["max-compute-workgroup-storage-size"]
    has_matrices = features >= MATRIX_FEATURES and workgroup_bytes >= _MATRIX_WORKGROUP_BYTES
    matrix_units = info.matrix_units if has_matrices else None
    return Capabilities(family, workgroup_bytes, subgroups, packed_dot, tuned=True, matrix_units=matrix_units)


assumed: ContextVar[Capabilities | None] = ContextVar("capabilities", default=None)


class Assuming(Block[None]):
    """Ops that this thread records in the block choose their schedules as if their device had these capabilities."""

    def __init__(self, capabilities: Capabilities) -> None:
        self._capabilities = capabilities
        self._outer = assumed.get()

    def _begin(self) -> None:
        assumed.set(self._capabilities)

    def _end(self, has_failed: bool) -> None:
        assumed.set(self._outer)
