"""The geometry of kernels that walk the middle axis of [outer, length, inner]; see shaders/lib/teams.wgsl."""

from typing import Any, NamedTuple

from gpuffn.kernels.families import family_of
from gpuffn.kernels.operands import groups, power_of_two, room_of
from gpuffn.runtime.device import Device

TEAM_PARAMS = ("count", "length", "inner", "block", "blocks", "lanes", "spread")
_COOPERATIVE_SIZE = 256
_SOLO_SIZE = 64
_LINE = 32  # values in a cache line
_SHORT_WALK = 128  # A lane takes this many values in about the time that one more dispatch would cost.
_LONG_WALK = 4096  # well under the drivers' loop cap
_LEAST_WALK = 16
_BUSY_WORKGROUPS = 256
_SOLO_BLOCK = 256


class Teams(NamedTuple):
    """Each block of each column has a team."""

    block: int
    """Its rows."""
    lanes: int = 1
    """Its invocations, a power of two."""
    spread: int = 1
    """How far apart they are in the workgroup. The teams of neighbouring columns lie between them."""
    size: int = _SOLO_SIZE
    """Of a workgroup."""

    @property
    def template(self) -> dict[str, object]:
        return {"teams": self.size == _COOPERATIVE_SIZE, "size": self.size}

    def blocks(self, length: int) -> int:
        return max(1, groups(length, self.block))

    def launch(self, outer: int, length: int, inner: int) -> tuple[int, dict[str, Any]]:
        """The workgroup count, and the values of `TEAM_PARAMS`."""
        count = outer * self.blocks(length) * inner
        values = count, length, inner, self.block, self.blocks(length), self.lanes, self.spread
        return groups(count, self.size // self.lanes), dict(zip(TEAM_PARAMS, values, strict=True))


def teams_for(device: Device, kind: str, outer: int, length: int, inner: int, solo_block: int) -> Teams:
    """A GPU takes a column whole unless that would leave it idle. A lone invocation takes `solo_block` rows."""
    # A part of a product may overflow where the whole, taken in order, does not. So a short one is taken in order.
    if kind == "prod" and length <= _SHORT_WALK:
        return Teams(_SHORT_WALK)
    if not family_of(device).cooperative:
        return Teams(min(solo_block, room_of(device)))
    spread = min(_LINE, power_of_two(inner))
    lanes = min(_COOPERATIVE_SIZE // spread, power_of_two(length // 8))
    walk = max(1, groups(length, lanes))
    blocks = groups(walk, _LONG_WALK)
    # Drawing noise for a value takes far longer than loading it, so those values are spread over more workgroups.
    if walk > (_LEAST_WALK if kind == "noisy" else _SHORT_WALK):
        workgroups = max(1, groups(outer * inner * lanes, _COOPERATIVE_SIZE))
        blocks = max(blocks, min(walk // _LEAST_WALK, groups(_BUSY_WORKGROUPS, workgroups)))
    block = lanes * 8 * groups(walk, 8 * blocks)
    return Teams(min(block, room_of(device)), lanes, spread, _COOPERATIVE_SIZE)


def teams_without_sums(device: Device, length: int) -> Teams:
    """For rows whose values each have a result of their own, so that they can be cut anywhere. A lane takes four."""
    if not family_of(device).cooperative:
        return Teams(_SOLO_BLOCK)
    lanes = min(_COOPERATIVE_SIZE, power_of_two(groups(length, 4)))
    return Teams(4 * lanes, lanes, size=_COOPERATIVE_SIZE)
