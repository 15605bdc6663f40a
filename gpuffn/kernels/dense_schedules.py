"""How a GPU divides a batch of products of plain tensors."""

import functools
from typing import NamedTuple

from gpuffn.kernels.families import Family
from gpuffn.kernels.operands import MAX_COLUMNS, groups, power_of_two

WORKGROUP_SIZE = 256
MOST_SPLITS = 256
# These costs are in the multiply-adds that a GPU does in the same time.
_DISPATCH_COST = 1 << 25
_PARTIAL_COST = 128  # of storing one share of a sum and loading it again
_RESULT_COST = 24
_SHORT_LOOP = 32  # loads in a row, which take about as long as a second dispatch would


class Tile(NamedTuple):
    """The results of one workgroup of shaders/dense/tiled.wgsl, or of one team of thin.wgsl."""

    rows: int
    columns: int
    step: int = 4
    """The depth that is multiplied at a time."""
    blocks: int = 1
    """Of 4 × 4 results each, side by side, for one invocation."""

    @property
    def slices(self) -> int:
        """The invocations that share each sum of a workgroup's tile."""
        return WORKGROUP_SIZE * 16 * self.blocks // (self.rows * self.columns)


TILES = {
    Tile(64, 128, 16, 2): 1.2,
    Tile(64, 64, 32): 1.3,
    Tile(32, 64, 32): 1.45,
    Tile(32, 32, 64): 1.5,
    Tile(16, 64, 32): 1.7,
    Tile(64, 16, 32): 1.7,
}
"""Each fits the least workgroup memory that WebGPU allows. The values are its instructions for a multiply-add."""


class Sizes(NamedTuple):
    batch: int
    rows: int
    columns: int
    depth: int

    @property
    def results(self) -> int:
        return self.batch * self.rows * self.columns

    def tiles(self, tile: Tile) -> int:
        return self.batch * groups(self.rows, tile.rows) * groups(self.columns, tile.columns)


class DenseSchedule(NamedTuple):
    shader: str
    tile: Tile
    share: int
    """The depth of one workgroup's sums. If that is not all of it, a second dispatch adds up the shares."""
    lanes: int = WORKGROUP_SIZE
    """The invocations that have one tile."""
    spacing: int = 1
    """How far apart those are in their workgroup."""

    def splits(self, sizes: Sizes) -> int:
        return groups(sizes.depth, self.share)

    def workgroups(self, sizes: Sizes) -> int:
        return self.splits(sizes) * groups(sizes.tiles(self.tile) * self.lanes, WORKGROUP_SIZE)


def _share(depth: int, splits: int, step: int) -> int:
    return min(MAX_COLUMNS, step * groups(depth, splits * step))


def _thin_schedule(family: Family, sizes: Sizes, along_depth: bool, most_splits: int) -> DenseSchedule:
    tile = Tile(1 if sizes.rows == 1 else 4, 1 if sizes.columns == 1 else 4)
    teams = sizes.tiles(tile)
    quads = groups(sizes.depth, 4)
    wanted = groups(family.busy_workgroups * WORKGROUP_SIZE, teams)
    lanes = power_of_two(min(wanted, groups(quads, 2), WORKGROUP_SIZE))
    # Enough neighbours must read side by side to use whole cache lines.
    if along_depth:
        lanes = max(lanes, min(8, power_of_two(groups(quads, 4))))
    else:
        lanes = min(lanes, WORKGROUP_SIZE // min(16, power_of_two(teams)))
    turns = groups(quads, lanes)
    splits = 1 if turns <= _SHORT_LOOP else min(groups(wanted, lanes), turns // 4, most_splits)
    spacing = 1 if along_depth else WORKGROUP_SIZE // lanes
    return DenseSchedule("thin", tile, _share(sizes.depth, splits, 4 * lanes), lanes, spacing)


def _tiled_cost(family: Family, sizes: Sizes, schedule: DenseSchedule) -> float:
    tile = schedule.tile
    splits = schedule.splits(sizes)
    workgroup = tile.rows * tile.columns * (TILES[tile] * schedule.share + _RESULT_COST * tile.slices)
    idle = family.busy_workgroups // 2  # while the last workgroups run, the other cores wait
    ending = _DISPATCH_COST + _PARTIAL_COST * splits * sizes.results if splits > 1 else 0
    return (schedule.workgroups(sizes) + idle) * workgroup + ending


@functools.lru_cache(maxsize=1024)
def dense_schedule(family: Family, sizes: Sizes, along_depth: bool, most_splits: int) -> DenseSchedule:
    """`along_depth` says whether the values of a sum lie side by side in the larger operand."""
    if min(sizes.rows, sizes.columns) <= 4 or max(sizes.rows, sizes.columns) <= 16:
        return _thin_schedule(family, sizes, along_depth, most_splits)
    schedules = (
        DenseSchedule("tiled", tile, _share(sizes.depth, 1 << power, tile.step))
        for tile in TILES
        if tile.columns <= family.tile_tokens
        for power in range(most_splits.bit_length())
    )
    return min(schedules, key=functools.partial(_tiled_cost, family, sizes))
