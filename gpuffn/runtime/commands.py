"""The commands that a recording is a list of: dispatches and copies."""

import weakref
from dataclasses import dataclass
from typing import Any, NamedTuple

from gpuffn.runtime.storage import ALIGNMENT, Storage

PARAMS_BYTES = ALIGNMENT
"""The size of a parameter slot."""
BYTE_COST = 8
"""Moving a byte takes a GPU at least as long as this many multiply-adds."""
BUS_BYTE_COST = 64
"""The same for a byte from the host's memory. The longest submit then reads 2 GiB, in well under a second."""
Grid = tuple[int, int, int]


class Range(NamedTuple):
    storage: Storage
    offset: int
    size: int
    owner: "weakref.ref[Any] | None" = None
    """The `Memory` of the tensor that is meant. A storage serves one tensor after another, and this tells them apart."""


@dataclass(slots=True)
class Dispatch:
    """A dispatch of a declared kernel. Its bind group is made when the recording ends and its parameters have a place."""

    label: str
    pipeline: Any
    layout: Any
    ranges: tuple[Range, ...]
    params: bytes
    grid: Grid
    cost: int
    formula: Any = None
    """What an elementwise dispatch computes, so that it can be fused with its neighbours. It names no buffer."""

    def on(self, ranges: tuple[Range, ...]) -> "Dispatch":
        """The same dispatch on other memory."""
        return Dispatch(self.label, self.pipeline, self.layout, ranges, self.params, self.grid, self.cost, self.formula)


@dataclass(slots=True)
class RawDispatch:
    """The user's own wgpu objects, with a grid or with the buffer and offset that hold one."""

    label: str
    pipeline: Any
    bind_group: Any
    grid: Grid | None
    indirect: tuple[Any, int] | None = None


@dataclass(slots=True)
class Copy:
    source: Range
    destination: Range


Command = Dispatch | RawDispatch | Copy
