"""What the kernels for many tensors share.

WGSL has no array of buffers, so each tensor of a dispatch has a slot: bindings of its own, and a case of a `switch`.
A workgroup takes a tile, which is some consecutive values of one tensor.
"""

from gpuffn.kernels.operands import groups, power_of_two
from gpuffn.runtime.commands import PARAMS_BYTES
from gpuffn.runtime.device import Device

_MOST_VALUES = 1 << 25  # It takes less than the smallest work budget.


def most_slots(bindings: int, other_params: int) -> int:
    """A slot needs two parameters, and there may be bindings for more slots than those allow."""
    return min(bindings, (PARAMS_BYTES // 4 - other_params) // 2)


def slots_for(tensors: int, most: int) -> int:
    """Each number of slots is a shader to compile, so some slots may stay empty."""
    return min(power_of_two(tensors), most)


def most_values(device: Device) -> int:
    """The most 4-byte values for one binding, and for one dispatch."""
    return min(device.span_bytes // 4, _MOST_VALUES)


def aligned(count: int, unit: int) -> int:
    return groups(count, unit) * unit


def workgroup_constants(device: Device) -> dict[str, int]:
    """A software adapter runs one turn of the loop in every case of a `switch`. In a long loop that hardly counts."""
    return {"WORKGROUP_SIZE": 8 if device.capabilities.family == "software" else 256}
