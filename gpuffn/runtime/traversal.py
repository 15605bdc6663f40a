"""The order in which an elementwise dispatch visits its elements, and how it reaches each view."""

import itertools
import math
from typing import Literal, NamedTuple

from gpuffn.runtime.formulas import Axes, Formula, View, fewest_axes
from gpuffn.runtime.strides import MAX_RANK

NARROW = ("f16", "bf16")
TILE = 32
_MOST_TILES = 3  # of workgroup memory, which fit the spec's floor
_SMALL = 4096  # elements, up to which the plainest shader is as fast as any

Access = Literal["quad", "repeated", "single", "tile"]
"""How an invocation's elements are moved: as one vector, as one value for all, one by one, or through a tile."""
Strides = tuple[int, ...]


class Traversal(NamedTuple):
    shape: tuple[int, ...]
    strides: list[Strides]
    """The strides of each view."""
    accesses: tuple[Access, ...]
    width: int
    """An invocation takes so many neighbours: 1 or 4."""
    is_ragged: bool = False
    """Whether some invocation takes fewer than `width`."""


def _inner_counts(axes: Axes) -> list[int]:
    """The number of elements within one step along each axis."""
    return [math.prod(size for size, _ in axes[axis + 1 :]) for axis in range(len(axes))]


def _stride_of(elements: int, axes: Axes, inner_counts: list[int]) -> int:
    """How far a view moves in memory over so many elements, which end within one of its axes."""
    axis = next(axis for axis, count in enumerate(inner_counts) if count <= elements)
    _, stride = axes[axis]
    return stride * (elements // inner_counts[axis])


def _common_axes(formula: Formula) -> list[tuple[int, Strides]] | None:
    """Each axis of a shape that all the views have, with their strides along it. [2, 3] and [3, 2] have none."""
    inner_counts = [_inner_counts(view.axes) for view in formula.views]
    cuts = sorted({formula.count, *itertools.chain(*inner_counts)}, reverse=True)
    axes = []
    for outer, inner in itertools.pairwise(cuts):
        if outer % inner:
            return None
        strides = [
            _stride_of(inner, view.axes, counts) for view, counts in zip(formula.views, inner_counts, strict=True)
        ]
        axes.append((outer // inner, tuple(strides)))
    return axes


def _in_order_of(axes: list[tuple[int, Strides]], view: int) -> list[tuple[int, Strides]]:
    """The fewest axes that pass through one view's memory in order."""
    joined: list[tuple[int, Strides]] = []
    for size, strides in sorted(axes, key=lambda axis: -abs(axis[1][view])):
        if joined and joined[-1][1] == tuple(size * stride for stride in strides):
            joined[-1] = joined[-1][0] * size, strides
        else:
            joined.append((size, strides))
    return joined


def _turned_axis(axes: list[tuple[int, Strides]], written: set[int]) -> tuple[int, list[int]] | None:
    """An axis other than the last along which some inputs are consecutive, and those inputs."""
    columns, last_strides = axes[-1]
    for axis, (rows, strides) in enumerate(axes[:-1]):
        turned = [
            view
            for view, (stride, last) in enumerate(zip(strides, last_strides, strict=True))
            if abs(stride) == 1 and abs(last) > 1 and view not in written
        ]
        if turned and min(rows, columns) >= TILE // 2:
            return axis, turned[:_MOST_TILES]
    return None


def _access_in_rows(view: View, strides: Strides) -> Access:
    """How a view moves four neighbours along the last axis, which start at a multiple of four."""
    if strides[-1] == 0:
        return "repeated"
    is_aligned = not any(each % 4 for each in (view.first, *strides[:-1]))
    return "quad" if strides[-1] == 1 and is_aligned else "single"


def _access_in_order(view: View, shape: tuple[int, ...], strides: Strides) -> Access:
    """How a view moves four neighbours that may pass from one row to the next."""
    axes = fewest_axes(shape, strides)
    if not axes or (len(axes) > 1 and axes[-1][0] % 4):
        return "single"
    return _access_in_rows(view, tuple(stride for _, stride in axes))


def traversal(formula: Formula, may_tile: bool) -> Traversal | None:
    """Choose a formula's traversal. Returns None if its views have no shape in common."""
    views = formula.views
    written = {view for view, _ in formula.stores}
    common = _common_axes(formula)
    if common is None:
        return None
    axes = _in_order_of(common, max(written))
    if len(axes) > MAX_RANK:
        return None
    turn = _turned_axis(axes, written) if may_tile and formula.count > _SMALL else None
    tiled_views: list[int] = []
    if turn:
        turned_axis, tiled_views = turn
        axes.insert(len(axes) - 2, axes.pop(turned_axis))
    if len(axes) in (0, 3, 5):  # fewer variants to compile
        axes.insert(0, (1, (0,) * len(views)))
    shape = tuple(size for size, _ in axes)
    strides: list[Strides] = list(zip(*(each for _, each in axes), strict=True))

    if tiled_views:
        accesses: tuple[Access, ...] = tuple(
            "tile" if index in tiled_views else _access_in_rows(view, strides[index])
            for index, view in enumerate(views)
        )
        return Traversal(shape, strides, accesses, width=4, is_ragged=shape[-1] % 4 > 0)
    accesses = tuple(_access_in_order(view, shape, own) for view, own in zip(views, strides, strict=True))
    is_ragged = formula.count % 4 > 0
    # Half a word takes two atomics to store, which costs more than loading the inputs one by one.
    fills_words = any(views[index].dtype in NARROW and accesses[index] == "quad" for index in written)
    if formula.count > _SMALL:
        takes_quads = fills_words or "single" not in accesses
    else:
        takes_quads = not is_ragged and "single" not in accesses
    if takes_quads:
        return Traversal(shape, strides, accesses, width=4, is_ragged=is_ragged)
    return Traversal(shape, strides, tuple("single" for _ in views), width=1)
