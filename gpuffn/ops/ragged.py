"""The order of a batch whose lengths are in a tensor, which the host never sees.

Every sequence is run for all the time steps, with zeros after its end. Only the indices that say where a sequence
ends depend on the lengths, and ops compute those, so a graph follows new ones.
"""

import functools

import numpy as np

from gpuffn.checks import Array
from gpuffn.kernels.gather import NO_ROW
from gpuffn.kernels.rnn.order import PackedOrder
from gpuffn.ops.elementwise import compute
from gpuffn.runtime.tensor import Tensor, tensor


def _indices(expression: str, *operands: Tensor | int) -> Tensor:
    return compute("sequence_indices", expression, operands, "u32", "u32")


def _rows_where(condition: Tensor, rows: Tensor) -> Tensor:
    return _indices(f"select({NO_ROW}u, b, a != 0u)", condition, rows)


class RaggedOrder(PackedOrder):
    def __init__(self, lengths: Tensor, steps: int, directions: int) -> None:
        super().__init__(lengths.device, np.full(len(lengths), steps), directions)
        is_valid = "a >= 1.0 && a <= b && a == floor(a)"
        self.errors = compute("sequence_errors", f"select(nan(), 0.0, {is_valid})", [lengths, steps])
        """For each sequence, NaN if its length is out of range, and otherwise 0."""
        self._last = compute("sequence_ends", f"select(b, a, {is_valid}) - 1.0", [lengths, steps], "u32")
        self._time = self._range(steps, 1)
        self._sequence = self._range(self.batch)
        self._is_present = _indices("u32(a <= b)", self._time, self._last)

    def _range(self, *shape: int) -> Tensor:
        return tensor(np.arange(np.prod(shape)).reshape(shape), "u32", device=self.device)

    def without_padding(self, rows: Array) -> Tensor:
        """`rows` has an index for each time and sequence. Those of the padding become `NO_ROW`."""
        return _rows_where(self._is_present, tensor(rows, "u32", device=self.device))

    def first_steps(self, reverse: bool) -> Tensor:
        starts = _indices("u32(a == b * c)", self._time, self._last, int(reverse))
        return _rows_where(starts, self._sequence).reshape(-1)

    def dense_rows(self) -> Tensor:
        """For each row, its place if the batch were packed without padding, longest sequence first."""
        earlier = _indices("u32(a < b)", self._sequence[:, None], self._sequence)
        ranks = _indices("u32(a + c > b)", self._last[:, None], self._last, earlier).sum(0)
        starts = _indices("min(a, b + 1u)", self._time, self._last).sum(1, keepdims=True)
        return _rows_where(self._is_present, _indices("a + b", starts, ranks)).reshape(-1)

    def _by_directions(self, rows: Tensor, direction: Tensor) -> Tensor:
        return _indices("a * b + c", rows, self.directions, direction)

    @functools.cached_property
    def _reversal(self) -> Tensor:
        direction = self._range(2)
        # The padding stays where it is, so that it comes last in both directions.
        times = _indices("select(a, b - a, c == 1u && a <= b)", self._time[..., None], self._last[:, None], direction)
        rows = _indices("a * b + c", times, self.batch, self._sequence[:, None])
        return self._by_directions(rows, direction).reshape(-1)

    @functools.cached_property
    def from_final(self) -> Tensor:
        rows = _indices("(a + 1u) * b + c", self._last, self.batch, self._sequence)
        return self._by_directions(rows, self._range(self.directions, 1)).reshape(-1)

    @functools.cached_property
    def to_final(self) -> Tensor:
        is_final = _indices("u32(a == b + 1u)", self._range(len(self.steps), 1, 1), self._last[:, None])
        return _rows_where(is_final, self._range(self.directions, self.batch).T).reshape(-1)
