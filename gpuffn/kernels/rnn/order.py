"""The order in which a batch of sequences is worked through.

*Packed* order has the rows of time step 0, then those of step 1 and so on, with the longest sequence first and no
padding. *Step* order is the same with a row for each direction, the second reading each sequence from its own end,
so both directions have the same sequences at every step. State arrays are in step order, after one row for each
sequence's initial state.
"""

import functools
from typing import NamedTuple

import numpy as np

from gpuffn.checks import Array
from gpuffn.kernels.gather import NO_ROW, record_gather
from gpuffn.runtime.device import Device
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import Tensor, tensor


class Step(NamedTuple):
    """A time step's rows of the state arrays."""

    previous: int
    """The first row of the step before."""
    current: int
    """Its own first row."""
    sequences: int
    ongoing: int
    """The sequences that have a following step."""

    @property
    def following(self) -> int:
        return self.current + self.sequences


class PackedOrder:
    def __init__(self, device: Device, lengths: Array, directions: int) -> None:
        self.device, self.directions, self.batch = device, directions, len(lengths)
        self.order = np.argsort(-lengths, kind="stable")
        self._lengths = lengths[self.order]
        counts = self.batch - np.cumsum(np.bincount(lengths, minlength=1))[:-1]
        self._starts = np.concatenate([[0], np.cumsum(counts)])
        self.total = int(self._starts[-1])
        self.times = np.repeat(np.arange(len(counts)), counts)
        self.ranks = np.arange(self.total) - self._starts[self.times]
        """With `times`, the sequence and the time of each packed row."""
        firsts = [0, *(self.batch + self._starts[:-1]).tolist()]
        sizes = [self.batch, *counts.tolist()]
        self.steps = list(map(Step, [0, *firsts], firsts, sizes, [*sizes[1:], 0]))
        """Of the state arrays: the initial state, then each time step."""

    @functools.cached_property
    def timetable(self) -> Tensor:
        """The fields of `steps`, for a kernel that runs many of them."""
        return self.indices(np.array(self.steps))

    def first_steps(self, reverse: bool) -> Tensor:
        """For each packed row, its sequence if a direction starts that there, and otherwise `NO_ROW`."""
        is_first = self.times == (self._lengths[self.ranks] - 1 if reverse else 0)
        return self.indices(np.where(is_first, self.order[self.ranks], NO_ROW))

    def indices(self, values: Array) -> Tensor:
        return tensor(values.ravel(), "u32", device=self.device)

    def inverse(self, indices: Array, rows: int) -> Tensor:
        inverse = np.full(rows, NO_ROW, np.uint32)
        inverse[indices.ravel()] = np.arange(indices.size)
        return self.indices(inverse)

    def _by_direction(self, rows: Array) -> Array:
        return np.asarray(np.add.outer(rows * self.directions, np.arange(self.directions)))

    @functools.cached_property
    def _reversal(self) -> Tensor:
        rows = self._by_direction(np.arange(self.total))
        rows[:, 1] = 2 * (self._starts[self._lengths[self.ranks] - 1 - self.times] + self.ranks) + 1
        return self.indices(rows)

    def reorder(self, recorder: CommandRecorder, source: Tensor, output: Tensor) -> Tensor:
        """From packed order to step order, or back."""
        if self.directions == 2:
            return record_gather(recorder, source, self._reversal, output)
        recorder.move(source.span(0, *output.shape), output)
        return output

    @functools.cached_property
    def _given_rows(self) -> Array:
        """Where each of a state array's initial rows lies in a state of shape [direction, batch, hidden]."""
        return np.add.outer(self.order, self.batch * np.arange(self.directions))

    @functools.cached_property
    def _final_rows(self) -> Array:
        """Where each row of such a state lies in a state array, after its sequence's last step."""
        last = self._by_direction(self.batch + self._starts[self._lengths - 1] + np.arange(self.batch))
        return last[np.argsort(self.order)].T

    @functools.cached_property
    def to_initial(self) -> Tensor:
        return self.indices(self._given_rows)

    @functools.cached_property
    def from_initial(self) -> Tensor:
        return self.inverse(self._given_rows, self._given_rows.size)

    @functools.cached_property
    def to_final(self) -> Tensor:
        return self.inverse(self._final_rows, (self.batch + self.total) * self.directions)

    @functools.cached_property
    def from_final(self) -> Tensor:
        return self.indices(self._final_rows)

    @functools.cached_property
    def previous(self) -> Tensor:
        """For each step's row, the state array's row of the step before."""
        return self.indices(self.ranks + np.where(self.times, self.batch + self._starts[self.times - 1], 0))
