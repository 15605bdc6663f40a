"""The geometry of kernels that reduce over each row; see shaders/lib/rows.wgsl."""

from typing import Any

from gpuffn.kernels.families import family_of
from gpuffn.kernels.operands import groups, power_of_two
from gpuffn.runtime.device import Device

_SOLO_COLUMNS = 1 << 14  # two passes over a longer row would come near the drivers' loop cap


def row_launch(device: Device, rows: int, columns: int, **template: object) -> tuple[int, dict[str, Any]]:
    """The workgroup count, and the `constants` and `template` of `Kernel.record`."""
    if not family_of(device).cooperative and columns <= _SOLO_COLUMNS:
        size, lanes = 8, 1
    else:
        size, lanes = 256, min(256, max(8, power_of_two(columns // 8)))
    options = {
        "constants": {"WORKGROUP_SIZE": size, "LANES": lanes},
        "template": {"teams": lanes > 1, "quads": columns % 4 == 0, **template},
    }
    return groups(rows, size // lanes), options
