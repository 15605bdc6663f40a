"""The loop over time: one dispatch a step, for both directions."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from gpuffn.errors import ArgumentError
from gpuffn.kernels.families import family_of
from gpuffn.kernels.matmul import record_long_matmul, record_matmul
from gpuffn.kernels.operands import groups, power_of_two
from gpuffn.kernels.rnn.order import PackedOrder, Rows
from gpuffn.runtime.bindings import Read, Weights, Write
from gpuffn.runtime.kernel import Kernel, builtin
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import Tensor
from gpuffn.runtime.weight import Matrix, Strided

GATES = {"tanh": 1, "relu": 1, "gru": 3, "lstm": 4}
_TILE = 4  # sequences for a team

_MATRICES: dict[str, Read | Weights] = {
    "w0": Weights(optional=True),
    "w1": Weights(optional=True),
    "products": Read(optional=True),
}
_PARAMS = dict.fromkeys(["sequences", "directions", "size", "columns", "previous", "current"], "u32")
FORWARD = builtin(
    "rnn/forward.wgsl",
    _MATRICES | {"biases": Read(), "gates": Write(), "hidden": Write(), "cells": Write(optional=True)},
    _PARAMS | {"hidden_bias": "f32"},
)
BACKWARD = builtin(
    "rnn/backward.wgsl",
    _MATRICES
    | {"gates": Read(), "hidden": Read(optional=True), "cells": Read(optional=True)}
    | {
        "grad_hidden": Write(),
        "grad_gates": Write(),
        "grad_cells": Write(optional=True),
        "grad_recurrent": Write(optional=True),
    },
    _PARAMS | dict.fromkeys(["following", "ongoing", "is_initial"], "u32"),
)


class _Loop:
    """Steps of one kernel over state arrays, of which a window is bound that moves only when it must."""

    def __init__(
        self,
        recorder: CommandRecorder,
        kernel: Kernel,
        kind: str,
        matrices: Sequence[Matrix],
        arrays: Mapping[str, Tensor | None],
    ) -> None:
        self._recorder, self._kernel, self._matrices = recorder, kernel, matrices
        self._arrays = {name: array for name, array in arrays.items() if array is not None}
        gates = self._arrays["gates"]
        self._total, self._directions, self._size = gates.shape[0], gates.shape[1], gates.shape[2] // GATES[kind]
        self._room = recorder.device.span_bytes // (4 * gates.shape[1] * gates.shape[2])
        self._window: tuple[range, dict[str, Any]] = range(0), {}
        columns = matrices[0].shape[1]
        size, lanes = (
            (128, min(32, power_of_two(groups(columns, 16)))) if family_of(recorder.device).cooperative else (8, 1)
        )
        self._unit_groups = groups(self._size, size // lanes)
        self._is_fused = all(len(matrix.boundaries) == 1 for matrix in matrices)
        self._shared: dict[str, Any] = {
            "label": f"{kind}_{kernel.name}",
            "constants": {"WORKGROUP_SIZE": size, "LANES": lanes},
            "template": {"kind": kind, "gate_count": GATES[kind], "teams": lanes > 1},
            "directions": self._directions,
            "size": self._size,
            "columns": columns,
        }
        if self._is_fused:
            self._shared |= {f"w{index}": matrix.rows(0, matrix.shape[0]) for index, matrix in enumerate(matrices)}

    def _bind(self, start: int, stop: int, upwards: bool) -> tuple[int, dict[str, Any]]:
        if start not in self._window[0] or stop - 1 not in self._window[0]:
            first = start if upwards else max(0, stop - self._room)
            rows = range(first, min(first + self._room, self._total))
            spans = {
                name: array.span(first * (array.size // self._total), len(rows), *array.shape[1:])
                for name, array in self._arrays.items()
            }
            self._window = rows, spans
        return self._window[0].start, self._window[1]

    def _products(self, vectors: str, source: Rows, sequences: int) -> Tensor:
        rows, columns = self._matrices[0].shape
        products = self._recorder.empty((self._directions, sequences, rows))
        array = Strided.of(self._arrays[vectors].span(0, self._total, self._arrays[vectors].size // self._total))
        for direction, matrix in enumerate(self._matrices if source.sequences else ()):
            own = array.rows(source.first, source.stop).columns(direction * columns, (direction + 1) * columns)
            output = products.span(direction * sequences * rows, source.sequences, rows)
            if isinstance(matrix, Strided):
                record_long_matmul(self._recorder, own, matrix, output, "recurrent_product")
            else:
                record_matmul(self._recorder, own, [matrix], output, label="recurrent_product")
        return products

    def step(self, vectors: str, source: Rows, steps: Mapping[str, Rows], upwards: bool, **arguments: Any) -> None:
        """`steps` are the rows that the kernel touches, and `source` those of the array `vectors` that it multiplies."""
        start, stop = min(rows.first for rows in steps.values()), max(rows.stop for rows in steps.values())
        if stop - start > self._room:
            raise ArgumentError(
                f"a batch must have at most {self._room // len(steps)} sequences to fit this device's bindings"
            )
        base, spans = self._bind(start, stop, upwards)
        sequences = steps["current"].sequences
        arguments |= {name: rows.first - base for name, rows in steps.items()}
        if not self._is_fused:
            arguments["products"] = self._products(vectors, source, sequences)
        self._kernel.record(
            self._recorder,
            groups(sequences, _TILE) * self._directions * self._unit_groups,
            cost=max(sequences, _TILE) * sum(matrix.shape[0] * matrix.shape[1] for matrix in self._matrices),
            **(self._shared | spans | arguments),
            sequences=sequences,
        )


def record_forward_steps(
    recorder: CommandRecorder,
    kind: str,
    layout: PackedOrder,
    matrices: Sequence[Matrix],
    biases: Tensor,
    arrays: Mapping[str, Tensor | None],
    first_step_bias: bool,
) -> None:
    loop = _Loop(recorder, FORWARD, kind, matrices, arrays)
    for index, (previous, current) in enumerate(zip(layout.steps, layout.steps[1:], strict=False)):
        source, hidden_bias = Rows(previous.first, current.sequences), float(first_step_bias or index > 0)
        loop.step(
            "hidden", source, {"previous": previous, "current": current}, True, biases=biases, hidden_bias=hidden_bias
        )


def _backwards(layout: PackedOrder) -> Iterator[tuple[Rows, Rows, Rows]]:
    steps = layout.steps
    for index in reversed(range(len(steps))):
        yield (
            steps[max(0, index - 1)],
            steps[index],
            steps[index + 1] if index + 1 < len(steps) else Rows(steps[index].first, 0),
        )


def record_backward_steps(
    recorder: CommandRecorder,
    kind: str,
    layout: PackedOrder,
    matrices: Sequence[Strided],
    arrays: Mapping[str, Tensor | None],
) -> None:
    loop = _Loop(recorder, BACKWARD, kind, [matrix.T for matrix in matrices], arrays)
    vectors = "grad_recurrent" if kind == "gru" else "grad_gates"
    for previous, current, following in _backwards(layout):
        steps = {"previous": previous, "current": current, "following": following}
        loop.step(vectors, following, steps, False, ongoing=following.sequences, is_initial=int(current.first == 0))
