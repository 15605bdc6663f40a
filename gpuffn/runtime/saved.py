"""The values that a gradient's rule will read, and how they outlast an in-place write."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from gpuffn.errors import StateError
from gpuffn.runtime.current import open_recorder
from gpuffn.runtime.memory import Memory, Snapshot, Status
from gpuffn.runtime.strides import ranges_overlap, reach
from gpuffn.runtime.tensor import Tensor

T = TypeVar("T")


class Saved:
    """The views of one memory that one rule reads."""

    def __init__(self, memory: Memory, views: Sequence[Tensor], reader: Status) -> None:
        self.memory = memory
        self._views = views
        self.snapshot = Snapshot(memory, reader)
        self.copy: Memory | None = None
        """The whole memory as it was before a write reached one of the views."""

    def overlaps(self, target: Tensor) -> bool:
        written = reach(target)
        return any(ranges_overlap(written, reach(view)) for view in self._views)


def saved_from(values: Sequence[object]) -> list[Saved]:
    by_memory: dict[Memory, list[Tensor]] = {}
    for value in values:
        if isinstance(value, Tensor):
            by_memory.setdefault(value.memory, []).append(value)
    if not by_memory:
        return []
    reader = open_recorder().status
    return [Saved(memory, views, reader) for memory, views in by_memory.items()]


def write_keeping(saved: Sequence[Saved], target: Tensor, write: Callable[[], object]) -> None:
    """Record `write`, which changes `target`. Before it, the memory is copied if any of `saved` needs what it changes."""
    recorder = open_recorder()
    intact = [each for each in saved if each.copy is None and not each.snapshot.is_stale]
    reached = {each for each in intact if each.overlaps(target)}
    if reached:
        whole = target.whole()
        copy = recorder.empty(whole.shape, whole.dtype)
        recorder.move(whole, copy)
    write()
    for each in intact:
        if each in reached:
            each.copy = copy.memory
        else:
            each.snapshot = Snapshot(each.memory, recorder.status)


def with_saved_values(saved: Sequence[Saved], rule: Callable[[], T]) -> T:
    """Record `rule`. It holds the tensors themselves, so their memory stands on the storage of its copy meanwhile."""
    if any(each.copy is None and each.snapshot.is_stale for each in saved):
        raise StateError("A tensor was written after the forward pass, and the gradient needs its earlier values")
    originals = [(each.memory, each.memory.storage, each.memory.ref) for each in saved if each.copy]
    try:
        for each in saved:
            if each.copy:
                # The copy must last as long as the commands.
                open_recorder().use_memory("A saved value", each.copy, writes=False)
                each.memory.storage = each.copy.storage
                each.memory.ref = each.copy.ref
        return rule()
    finally:
        for memory, storage, ref in originals:
            memory.storage = storage
            memory.ref = ref
