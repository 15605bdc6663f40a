"""What a recorder reports of its commands."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from gpuffn.runtime.commands import Command, Copy, Grid


class DispatchInfo(NamedTuple):
    label: str
    workgroups: Grid | None
    """None for an indirect dispatch."""


def dispatches_of(commands: Iterable[Command]) -> list[DispatchInfo]:
    return [DispatchInfo(each.label, each.grid) for each in commands if not isinstance(each, Copy)]


@dataclass(frozen=True)
class RecorderStats:
    op_count: int
    """Dispatches and raw passes."""
    op_label_counts: dict[str, int]
    dispatches: list[DispatchInfo]
    compute_pass_count: int
    temp_buffer_count: int
    submitted: bool


def count_passes(commands: Iterable[Command], is_timed: bool) -> int:
    """The compute passes that these commands need. Neighbouring dispatches share one, unless they are timed."""
    passes = 0
    is_in_pass = False
    for command in commands:
        is_dispatch = not isinstance(command, Copy)
        if is_dispatch and not is_in_pass:
            passes += 1
        is_in_pass = is_dispatch and not is_timed
    return passes
