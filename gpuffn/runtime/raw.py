"""Checks of the wgpu objects and grids that users hand to a recorder."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpuffn import checks
from gpuffn.errors import ArgumentError, ArgumentTypeError
from gpuffn.runtime.commands import Grid
from gpuffn.runtime.device import Device
from gpuffn.runtime.usage import Usage

GRID_BYTES = 12
"""An indirect dispatch reads three u32."""


def require_own(name: str, value: Any, kind: str, device: Device) -> None:
    """`kind` is the name of a class, since each implementation has its own."""
    if type(value).__name__ != kind:
        raise ArgumentTypeError(f"{name} must be a {kind}, got {type(value).__name__}")
    if value._device is not device.wgpu:
        raise ArgumentError(f"{name} must belong to the recorder's device, {device}, got one of another device")


def check_launch(device: Device, pipeline: Any, bind_group: Any) -> None:
    require_own("pipeline", pipeline, "GPUComputePipeline", device)
    require_own("bind_group", bind_group, "GPUBindGroup", device)


def checked_grid(device: Device, workgroups: int | Sequence[int]) -> Grid:
    counts = checks.shape("workgroups", workgroups)
    limit = device.limits["max-compute-workgroups-per-dimension"]
    if not 1 <= len(counts) <= 3 or max(counts) > limit:
        raise ArgumentError(f"workgroups must be one to three counts of at most {limit}, got {workgroups}")
    x, y, z = (*counts, 1, 1)[:3]
    return x, y, z


def checked_indirect(device: Device, buffer: Any, offset: int) -> tuple[Any, int]:
    require_own("indirect_buffer", buffer, "GPUBuffer", device)
    if not buffer.usage & Usage.INDIRECT:
        raise ArgumentError(f"indirect_buffer must have the usage INDIRECT, got the usage {buffer.usage}")
    if checks.integer("indirect_offset", offset, 0, buffer.size - GRID_BYTES) % 4:
        raise ArgumentError(f"indirect_offset must be a multiple of 4, got {offset}")
    return buffer, offset


def checked_usage(usage: int | str) -> int:
    if not isinstance(usage, str):
        return checks.integer("usage", usage)
    known = [flag for flag in dir(Usage) if flag.isupper()]
    names = {checks.choice("usage", name.strip().upper(), known) for name in usage.split("|")}
    return sum(getattr(Usage, name) for name in names)


def checked_bytes(name: str, data: object) -> bytes:
    if isinstance(data, bytes | bytearray | memoryview):
        return bytes(data)
    # A list, like NumPy's default dtypes, would give 64-bit values, which a shader would misread.
    if not isinstance(data, np.ndarray | np.generic) or (data.dtype.kind in "fiu" and data.dtype.itemsize == 8):
        raise ArgumentTypeError(f"{name} must be bytes or an array of 32-bit values, got {data!r}")
    return data.tobytes()
