"""The loop over time, forward or backward, as every schedule of it sees it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from gpuffn.kernels.rnn.order import PackedOrder, Step
from gpuffn.runtime.bindings import Binding, Read, Write
from gpuffn.runtime.kernel import Kernel, builtin
from gpuffn.runtime.tensor import Tensor
from gpuffn.runtime.weight import Matrix

GATES = {"tanh": 1, "relu": 1, "gru": 3, "lstm": 4}

_FORWARD = {"hidden_bias": Read(), "gates": Write(), "hidden": Write(), "cells": Write(optional=True)}
_BACKWARD = {
    "gates": Read(),
    "hidden": Read(optional=True),
    "cells": Read(optional=True),
    "grad_hidden": Write(),
    "grad_gates": Write(),
    "grad_cells": Write(optional=True),
    "grad_recurrent": Write(optional=True),
}


def cell_kernels(file: str, bindings: Mapping[str, Binding], counts: Sequence[str]) -> dict[bool, Kernel]:
    """A schedule's two kernels, by whether they go backward. `bindings` and `counts` are the schedule's own."""
    params = dict.fromkeys(["directions", "size", "columns", "base", *counts], "u32")
    return {
        False: builtin(file, {**bindings, **_FORWARD}, params | {"first_step_bias": "f32"}, checked=False),
        True: builtin(file, {**bindings, **_BACKWARD}, params, checked=False),
    }


def _vectors(kind: str, is_backward: bool) -> str:
    if not is_backward:
        return "hidden"
    return "grad_recurrent" if kind == "gru" else "grad_gates"


def cell_template(kind: str, is_backward: bool) -> dict[str, object]:
    return {
        "cell": "rnn/backward.wgsl" if is_backward else "rnn/forward.wgsl",
        "kind": kind,
        "is_backward": is_backward,
        "gate_count": GATES[kind],
        "unit_rows": 1 if is_backward else GATES[kind],
        "vectors": _vectors(kind, is_backward),
    }


@dataclass(frozen=True)
class Recurrence:
    kind: str
    layout: PackedOrder
    matrices: Sequence[Matrix]
    """The recurrent matrix of each direction, which is transposed for the backward pass."""
    arrays: Mapping[str, Tensor | None]
    """The state arrays, by the names of their bindings."""
    extras: Mapping[str, object]
    """The cell's other arguments."""
    is_backward: bool = False

    @property
    def label(self) -> str:
        return f"{self.kind}_{'backward' if self.is_backward else 'forward'}"

    @property
    def template(self) -> dict[str, object]:
        return cell_template(self.kind, self.is_backward)

    @property
    def size(self) -> int:
        """The number of hidden units."""
        return min(self.matrices[0].shape)

    @property
    def first_step(self) -> int:
        """The first of the layout's steps that it visits. Only the backward pass has work at the initial state."""
        return 0 if self.is_backward else 1

    @property
    def vectors(self) -> Tensor:
        """The state array that the matrices multiply."""
        array = self.arrays[_vectors(self.kind, self.is_backward)]
        assert array is not None
        return array

    @cached_property
    def room(self) -> int:
        """The most rows of the state arrays that fit a binding."""
        return self.layout.device.span_bytes // (4 * len(self.matrices) * GATES[self.kind] * self.size)

    @property
    def matrices_fit(self) -> bool:
        """Each matrix fits one binding."""
        return all(len(matrix.boundaries) == 1 for matrix in self.matrices)

    def touched(self, earliest: Step, latest: Step) -> range:
        """The rows that these steps, and those between them, read or write."""
        return range(earliest.previous, latest.following + (latest.ongoing if self.is_backward else 0))

    def arguments(self, rows: range) -> dict[str, Any]:
        """The cell's bindings and parameters, with these rows of the state arrays bound."""
        spans = {
            name: array.span(rows.start * array.shape[1] * array.shape[2], len(rows), *array.shape[1:])
            for name, array in self.arrays.items()
            if array is not None
        }
        sizes = {"directions": len(self.matrices), "size": self.size, "columns": self.matrices[0].shape[1]}
        return {**spans, **sizes, **self.extras, "base": rows.start}
