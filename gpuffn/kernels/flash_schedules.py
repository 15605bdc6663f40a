"""How attention over tensors divides its scores."""

import math
from typing import NamedTuple

from gpuffn.kernels.families import family_of
from gpuffn.kernels.operands import groups, power_of_two
from gpuffn.kernels.problem import TILE_BYTES
from gpuffn.runtime.device import Device

_WORKGROUP_SIZE = 128
_TILED_WORKGROUP_SIZE = 256
MAX_HEAD_SIZE = 4 * _WORKGROUP_SIZE
_MAX_TILED_HEAD_SIZE = 128  # the sums of a larger one would not fit the registers
_LEAST_SPLIT_STEPS = 4  # fewer take less time than a second dispatch
_MOST_SPLITS = 64


class FlashSchedule(NamedTuple):
    is_tiled: bool
    """Whether it is shaders/tensor/flash_tiled.wgsl, or flash_attention.wgsl."""
    lanes: int
    """The invocations that share four rows of the scores."""
    blocks: int = 1
    """The quads of a row's result that each of them has."""
    splits: int = 1
    """The workgroups that share a row's columns."""

    @property
    def rows(self) -> int:
        """Of one workgroup."""
        return 4 * (_TILED_WORKGROUP_SIZE if self.is_tiled else _WORKGROUP_SIZE) // self.lanes

    @property
    def stretch(self) -> int:
        """The columns of one dispatch. Each takes at most 3 loop iterations, which stays under the drivers' cap."""
        return self.splits << 14 if self.is_tiled else 1 << 12

    @property
    def product_cost(self) -> int:
        """Of multiplying two vectors, at about a half or a quarter of the peak rate."""
        return 4 * self.lanes * self.blocks * (2 if self.is_tiled else 4)


def flash_schedule(device: Device, kind: str, head_size: int) -> FlashSchedule:
    quads = head_size // 4
    family = family_of(device)
    has_tiles = family.cooperative and device.capabilities.workgroup_bytes >= TILE_BYTES
    largest = family.key_gradient_size if kind == "grad_keys" else _MAX_TILED_HEAD_SIZE
    if not has_tiles or head_size > largest or kind == "grad_mask":
        return FlashSchedule(False, max(4, power_of_two(quads)))
    lanes = 8 if quads <= 8 else 16
    return FlashSchedule(True, lanes, groups(quads, lanes))


def key_splits(device: Device, schedule: FlashSchedule, queries: tuple[int, ...], keys: int) -> int:
    """The workgroups that must share the keys of a tiled schedule to fill the GPU. `queries` has the leading axes too."""
    tiles = math.prod(queries[:-1]) * groups(queries[-1], schedule.rows)
    steps = groups(keys, 4 * schedule.lanes)
    busy = family_of(device).busy_workgroups
    if tiles >= busy or steps < _LEAST_SPLIT_STEPS:
        return 1
    return min(_MOST_SPLITS, steps, groups(2 * busy, tiles))
