"""A model's recordings, kept by the shapes that they serve."""

import math
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

from gpuffn.engine.profile import Profiler
from gpuffn.runtime.device import Device
from gpuffn.runtime.graph import Graph
from gpuffn.runtime.memory import Pool
from gpuffn.runtime.recorder import CommandRecorder

T = TypeVar("T")
_MOST_GRAPHS = 48


def captured(recorder: CommandRecorder, record: Callable[[], T]) -> tuple[Graph, T]:
    """Call `record` with `recorder` open. Return the graph of its commands, and its result.

    The block aborts a recording that fails. Left open, it would keep every later one from using the tensors that it writes.
    """
    with recorder:
        result = record()
        return recorder.capture(), result


class Graphs:
    def __init__(self, device: Device, scratch: Sequence[int], profiler: Profiler) -> None:
        """`scratch` has the sizes of the buffers that the largest steps need, which are then set aside at once."""
        self.device = device
        self.profiler = profiler
        # Steps run one after another and leave nothing in their intermediates, so they all share one pool.
        self.pool = Pool(device, slack=math.inf)
        self.pool.returned += [device.allocate(size) for size in scratch]
        self._kept: OrderedDict[Hashable, tuple[Graph, Any]] = OrderedDict()
        self.timed: list[CommandRecorder] = []
        """These recordings of the current step have timings for the profile."""

    def recorder(self, timed: bool = False) -> CommandRecorder:
        recorder = CommandRecorder(self.device, "step", profile=timed)
        recorder.pool = self.pool
        return recorder

    def get(self, key: Hashable, record: Callable[[], T]) -> tuple[Graph, T]:
        """Return the graph and the result that are kept under `key`. If there are none, `record` makes them."""
        is_timed = self.profiler.active is not None
        if key in self._kept and not is_timed:
            self._kept.move_to_end(key)
            return self._kept[key]
        recorder = self.recorder(is_timed)
        made = captured(recorder, record)
        if is_timed:  # Each dispatch has a pass of its own, which later steps must not pay for.
            self.timed.append(recorder)
        else:
            self._kept[key] = made
            if len(self._kept) > _MOST_GRAPHS:
                self._kept.popitem(last=False)
        return made

    def clear(self) -> None:
        self._kept.clear()
