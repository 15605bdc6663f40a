"""What suits each family of devices. docs/performance.md says which rows were measured, and how."""

from typing import NamedTuple

from gpuffn.runtime.device import Device


class Family(NamedTuple):
    cooperative: bool = True
    """Invocations share a sum, through barriers. On a CPU a barrier is a switch of coroutines, so each works alone."""
    byte_unpacking: str = "convert"
    """See shaders/lib/unpack.wgsl."""
    vector_tokens: int = 4
    """The most tokens whose sums the vector schedule keeps in registers."""
    tile_tokens: int = 64
    """The same for a workgroup of the tiled schedule."""
    prefetch: int = 0
    busy_workgroups: int = 128
    """A product is cut finer until it has this many."""


FAMILIES = {
    "software": Family(cooperative=False, byte_unpacking="mantissa"),
    "nvidia": Family(byte_unpacking="half", vector_tokens=8, tile_tokens=128, busy_workgroups=256, prefetch=1),
    "amd": Family(tile_tokens=128),
    "intel": Family(),
    "generic": Family(),
}


def family_of(device: Device) -> Family:
    return FAMILIES[device.capabilities.family]
