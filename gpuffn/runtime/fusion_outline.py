"""What fusion is told of a recording, and what it decides. Both are plain data that name no buffer."""

from typing import Any, Literal, NamedTuple

from gpuffn.runtime.commands import Grid
from gpuffn.runtime.formulas import Formula


class Outline(NamedTuple):
    """All that fusion depends on. From `storages` on, each field has an entry for each range of each command."""

    work_budget: int
    family: str
    kinds: tuple[Formula | Literal["copy", "raw"] | int, ...]
    """Each command's kind. A dispatch with no formula has its number of ranges here."""
    storages: tuple[int, ...]
    """The position of the first range with the same storage."""
    owners: tuple[int, ...]
    """The position of the first range with the same owner, or -1 for none."""
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    held: tuple[bool, ...]
    """Whether anything outside the recording can still see the values."""


class Chain(NamedTuple):
    """The dispatch that stands for several commands."""

    label: str
    pipeline: Any
    layout: Any
    ranges: tuple[tuple[int, int, int], ...]
    """For each binding, the position of a range with its storage, and then its offset and size."""
    numbers: tuple[tuple[int, int], ...]
    """Each command that has numbers, and their length in bytes."""
    params: bytes
    """The parameters that follow the numbers."""
    grid: Grid
    cost: int


Plan = list[int | Chain]
"""The new commands. An integer is the position of one that stays as it is."""
