"""What suits each family of devices. docs/performance.md says which rows were measured, and how."""

from typing import NamedTuple

from gpuffn.runtime.device import Device


class Family(NamedTuple):
    cooperative: bool = True
    """Invocations share a sum, through barriers. On a CPU a barrier is a switch of coroutines, so each works alone."""
    byte_unpacking: str = "mantissa"
    """See shaders/lib/unpack.wgsl."""
    vector_tokens: int = 4
    """The most tokens whose sums the vector schedule keeps in registers."""
    tile_tokens: int = 64
    """The same for a workgroup of the tiled schedule."""
    integer_tokens: int = 8
    """The same for the vector schedule in integers."""
    matrix_tokens: int = 128
    """The same for a workgroup of the matrix schedule."""
    matrix_head_size: int = 512
    """The largest head whose attention on matrix units fits the registers."""
    key_gradient_size: int = 128
    """The largest head whose keys' and values' gradients fit the registers in a tiled schedule."""
    busy_workgroups: int = 128
    """A product is cut finer until it has this many."""
    recurrent_invocations: int = 256
    """The largest workgroup whose invocations can each keep some of a recurrent matrix in registers."""
    recurrent_weights: int = 64
    """How many weights each keeps. It is a multiple of 16."""


FAMILIES = {
    "software": Family(cooperative=False),
    "nvidia": Family(
        vector_tokens=8, integer_tokens=12, tile_tokens=128, busy_workgroups=256, recurrent_invocations=512
    ),
    "amd": Family(byte_unpacking="convert", tile_tokens=128, integer_tokens=12, recurrent_invocations=1024),
    "intel": Family(
        byte_unpacking="convert", matrix_tokens=64, matrix_head_size=128, key_gradient_size=32, recurrent_weights=48
    ),
    "generic": Family(),
}


def family_of(device: Device) -> Family:
    return FAMILIES[device.capabilities.family]
