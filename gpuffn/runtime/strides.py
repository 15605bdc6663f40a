"""Walking several views of one shape together, in pieces that each fit a binding and a submit."""

import math
from collections.abc import Iterator, Sequence

from gpuffn.runtime.tensor import Tensor

MAX_RANK = 6
Box = tuple[tuple[int, int], ...]
"""The first index and the count along each axis."""


def collapsed(views: Sequence[Tensor]) -> list[Tensor]:
    """The same views with the fewest axes, and at least one."""
    shape: list[int] = []
    strides: list[list[int]] = [[] for _ in views]
    strides_by_axis = zip(*(view.strides for view in views), strict=True)
    for size, steps in zip(views[0].shape, strides_by_axis, strict=True):
        if size == 1:
            continue
        joins = bool(shape) and all(own[-1] == step * size for own, step in zip(strides, steps, strict=True))
        if joins:
            shape[-1] *= size
            for own, step in zip(strides, steps, strict=True):
                own[-1] = step
        else:
            shape.append(size)
            for own, step in zip(strides, steps, strict=True):
                own.append(step)
    return [view.restrided(tuple(shape) or (1,), tuple(own) or (1,)) for view, own in zip(views, strides, strict=True)]


def within(view: Tensor, box: Box) -> Tensor:
    """The part of a view that lies in a box."""
    offset = sum(first * stride for (first, _), stride in zip(box, view.strides, strict=True))
    return view.restrided(tuple(count for _, count in box), view.strides, offset)


def _axis_to_split(views: Sequence[Tensor], most: int, counts: Sequence[int]) -> int | None:
    """The axis along which a box of these counts must be halved, or None if it is small enough."""
    room = views[0].device.span_bytes
    for view in views:
        itemsize = view.itemsize
        extents = [(count - 1) * abs(stride) * itemsize for count, stride in zip(counts, view.strides, strict=True)]
        if sum(extents) + 4 > room:
            return extents.index(max(extents))
    long_axes = [axis for axis, count in enumerate(counts) if count > 1]
    if math.prod(counts) > most or len(long_axes) > MAX_RANK:
        return long_axes[0]
    return None


def boxes(views: Sequence[Tensor], most: int, box: Box | None = None) -> Iterator[Box]:
    """Pieces of at most `most` indices and `MAX_RANK` long axes, in which every view lies within one binding."""
    box = box or tuple((0, size) for size in views[0].shape)
    axis = _axis_to_split(views, most, [count for _, count in box])
    if axis is None:
        yield box
        return
    first, count = box[axis]
    half = count // 2 if count < 16 else count // 8 * 4  # A multiple of four keeps quads aligned.
    for part in ((first, half), (first + half, count - half)):
        yield from boxes(views, most, (*box[:axis], part, *box[axis + 1 :]))


def covering(view: Tensor) -> tuple[Tensor, int]:
    """The consecutive elements from a view's lowest to its highest, and where among them the view starts."""
    reaches = [(size - 1) * stride for size, stride in zip(view.shape, view.strides, strict=True)]
    lead = -sum(each for each in reaches if each < 0)
    return Tensor(view.memory, (sum(map(abs, reaches)) + 1,), view.dtype, view.start - lead), lead


def reach(view: Tensor) -> range:
    """The places in its memory from a view's lowest element to its highest."""
    whole = covering(view)[0] if view.size else view
    return range(whole.start, whole.start + whole.size)


def ranges_overlap(first: range, second: range) -> bool:
    return max(first.start, second.start) < min(first.stop, second.stop)
