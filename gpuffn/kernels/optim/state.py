"""Where a parameter group keeps its state: in a few flat tensors of u32, the shards, which each need one binding.

A shard has the group's settings, then a row of a table for each tile, and then the state of some parameters.
"""

import functools
from typing import NamedTuple

import numpy as np

from gpuffn.checks import Array
from gpuffn.kernels.operands import chunks, groups
from gpuffn.kernels.optim.slots import aligned

TILE = 1024
SETTINGS = 8
"""The number of floats at the start of a shard."""
COLUMNS = ("piece", "first", "count", "state0", "state1", "steps")
"""Of the table. They are the members of `Tile` in optim/update.wgsl."""
_LINE = 32  # Each array of state starts a cache line.


class Piece(NamedTuple):
    """Consecutive values of a parameter: all of them, unless their state is too large for a shard."""

    param: int
    first: int
    size: int
    tiles: range
    """Its rows of the table."""
    places: tuple[int, ...]
    """Where each array of its state starts in the shard."""


class Shard(NamedTuple):
    pieces: tuple[Piece, ...]
    size: int

    def table(self, steps: Array) -> Array:
        """`steps` has each parameter's count. Each tile keeps that for itself, so that no dispatch has to count."""
        rows = np.empty((self.pieces[-1].tiles.stop, len(COLUMNS)), np.uint32)
        for index, piece in enumerate(self.pieces):
            first = TILE * np.arange(len(piece.tiles))
            count = np.minimum(TILE, piece.size - first)
            columns = index, first, count, piece.places[0] + first, piece.places[-1] + first, steps[piece.param]
            rows[piece.tiles.start : piece.tiles.stop] = np.stack(np.broadcast_arrays(*columns), 1)
        return rows


def _tile_count(size: int) -> int:
    """An empty parameter counts its steps too."""
    return max(1, groups(size, TILE))


def _shard(parts: list[tuple[int, int, int]], arrays: int) -> Shard:
    pieces = []
    tile = 0
    place = aligned(SETTINGS + len(COLUMNS) * sum(_tile_count(size) for _, _, size in parts), _LINE)
    for param, first, size in parts:
        stride = aligned(size, _LINE)
        places = tuple(place + index * stride for index in range(arrays))
        pieces.append(Piece(param, first, size, range(tile, tile + _tile_count(size)), places))
        tile += _tile_count(size)
        place += arrays * stride
    return Shard(tuple(pieces), place)


@functools.lru_cache(maxsize=64)
def shards_for(sizes: tuple[int, ...], arrays: int, most_values: int) -> tuple[Shard, ...]:
    """For parameters of these sizes, which have so many arrays of state each."""
    room = most_values - SETTINGS - _LINE
    longest = (room - len(COLUMNS)) * TILE // (arrays * TILE + len(COLUMNS)) // _LINE * _LINE
    shards: list[list[tuple[int, int, int]]] = []
    left = 0
    # Clipping packs its results in order of size too, so neighbours here have their gradients in one buffer.
    for param in sorted(range(len(sizes)), key=sizes.__getitem__):
        for first, size in list(chunks(sizes[param], longest)) or [(0, 0)]:
            needed = arrays * aligned(size, _LINE) + len(COLUMNS) * _tile_count(size)
            if needed > left or first:  # A dispatch may not write one buffer through two bindings.
                shards.append([])
                left = room
            shards[-1].append((param, first, size))
            left -= needed
    return tuple(_shard(parts, arrays) for parts in shards)
