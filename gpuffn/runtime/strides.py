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
    for size, steps in zip(views[0].shape, zip(*(view.strides for view in views), strict=True), strict=True):
        if size == 1:
            continue
        joins = bool(shape) and all(own[-1] == step * size for own, step in zip(strides, steps, strict=True))
        shape[len(shape) - joins :] = [size * shape[-1] if joins else size]
        for own, step in zip(strides, steps, strict=True):
            own[len(own) - joins :] = [step]
    return [view.restrided(tuple(shape) or (1,), tuple(own) or (1,)) for view, own in zip(views, strides, strict=True)]


def within(view: Tensor, box: Box) -> Tensor:
    offset = sum(first * stride for (first, _), stride in zip(box, view.strides, strict=True))
    return view.restrided(tuple(count for _, count in box), view.strides, offset)


def boxes(views: Sequence[Tensor], most: int, box: Box | None = None) -> Iterator[Box]:
    """Pieces of at most `most` indices and `MAX_RANK` long axes, in which every view lies within one binding."""
    box = box or tuple((0, size) for size in views[0].shape)
    counts, room = [count for _, count in box], views[0].device.span_bytes
    reaches = (
        [(count - 1) * abs(stride) * view.itemsize for count, stride in zip(counts, view.strides, strict=True)]
        for view in views
    )
    if too_wide := next((each for each in reaches if sum(each) + 4 > room), None):
        axis = too_wide.index(max(too_wide))
    elif math.prod(counts) > most or sum(count > 1 for count in counts) > MAX_RANK:
        axis = next(axis for axis, count in enumerate(counts) if count > 1)
    else:
        yield box
        return
    first, count = box[axis]
    half = count // 2 if count < 16 else count // 8 * 4  # quads stay aligned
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
