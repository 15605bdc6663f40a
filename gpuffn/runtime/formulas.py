"""What an elementwise dispatch computes, as plain data. It names no buffer and holds no number's value."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

WGSL_TYPES = {"f32": "f32", "f16": "f32", "bf16": "f32", "u32": "u32", "i32": "i32", "bool": "u32"}
Axes = tuple[tuple[int, int], ...]
"""The size and the stride of each axis."""


def fewest_axes(sizes: Iterable[int], strides: Iterable[int]) -> Axes:
    """Two views that visit the same places in the same order get the same axes, whatever their shapes."""
    axes: list[tuple[int, int]] = []
    for size, stride in zip(sizes, strides, strict=True):
        if axes and axes[-1][1] == size * stride:
            outer_size, _ = axes[-1]
            axes[-1] = (outer_size * size, stride)
        elif size > 1:
            axes.append((size, stride))
    return tuple(axes)


class View(NamedTuple):
    """The places of a formula's elements in one binding."""

    dtype: str
    first: int
    axes: Axes

    @property
    def is_one_value(self) -> bool:
        """Whether all of its elements lie in one place."""
        return not any(stride for _, stride in self.axes)


class Operand(NamedTuple):
    name: str
    """The name that the step's expression has for the operand."""
    source: Literal["view", "number", "step"]
    position: int
    """The operand's index among the formula's views, numbers or steps."""
    dtype: str
    compute_type: str


class Step(NamedTuple):
    """One op. Later steps see its result as it would be stored in `dtype`."""

    expression: str
    operands: tuple[Operand, ...]
    dtype: str


@dataclass(frozen=True, eq=False, slots=True)
class Formula:
    """A chain of steps on views. It is compared by identity, which is cheap; `interned` gives equal formulas one identity."""

    label: str
    count: int
    """The number of elements in each view."""
    views: tuple[View, ...]
    """There is a view for each of the dispatch's ranges."""
    numbers: int
    """So many words at the start of the dispatch's parameters are the bits of numbers."""
    steps: tuple[Step, ...]
    stores: tuple[tuple[int, int], ...]
    """Each view that is written, with the step whose result it gets."""
    owns_its_words: bool = False
    """The last view is consecutive, and shares no word with another value."""


interned = functools.lru_cache(maxsize=4096)(Formula)
