"""What an adapter does not report and a shader has to find out."""

from gpuffn.runtime.bindings import Write
from gpuffn.runtime.device import Device
from gpuffn.runtime.kernel import builtin
from gpuffn.runtime.tensor import zeros

SUBGROUP_SIZE = builtin("runtime/subgroup_size.wgsl", {"size": Write("u32")})


def subgroup_size(device: Device) -> int | None:
    """The lanes in a subgroup, or None on a device without subgroups."""
    if "subgroup" not in device.features:
        return None
    if "subgroup_size" not in device.cache:
        size = zeros(1, "u32", device=device)
        SUBGROUP_SIZE.run(1, size=size)
        # Not through `numpy`, which would run the caller's completion tasks while an op is recorded.
        device.cache["subgroup_size"] = size.from_bytes(size.start_read().result(run_tasks=False))[0]
    return int(device.cache["subgroup_size"])
