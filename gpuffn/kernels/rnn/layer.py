"""One recurrent layer over a packed batch, and its backward pass."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gpuffn.kernels.gather import record_gather
from gpuffn.kernels.matmul import Epilogue, record_long_matmul, record_matmul, record_matmul_backward
from gpuffn.kernels.reduce import record_column_sum
from gpuffn.kernels.rnn.order import PackedOrder
from gpuffn.kernels.rnn.persistent import fitting_shares, record_persistent
from gpuffn.kernels.rnn.recurrence import GATES, Recurrence
from gpuffn.kernels.rnn.steps import record_steps
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import Tensor, zeros
from gpuffn.runtime.weight import Matrix, Strided


class Direction(NamedTuple):
    w_ih: Matrix
    w_hh: Matrix
    b_ih: Tensor | None
    b_hh: Tensor | None


@dataclass(frozen=True)
class LayerPass:
    """A forward pass, with all that its backward pass needs. The arrays are state arrays; see order.py."""

    kind: str
    layout: PackedOrder
    directions: Sequence[Direction]
    first_step_bias: bool
    input: Tensor
    gates: Tensor
    hidden: Tensor
    cells: Tensor | None

    @property
    def states(self) -> list[Tensor]:
        """h, and an LSTM's c."""
        return [self.hidden, self.cells] if self.kind == "lstm" and self.cells is not None else [self.hidden]

    def output(self, recorder: CommandRecorder) -> Tensor:
        """[packed rows, directions · hidden size]"""
        _, directions, size = self.hidden.shape
        output = recorder.empty((self.layout.total, directions * size))
        return self.layout.reorder(recorder, _after(self.hidden, self.layout.batch), output)


def _after(array: Tensor, first: int) -> Tensor:
    """The rows from `first`, as a matrix."""
    width = array.shape[1] * array.shape[2]
    return array.span(first * width, array.shape[0] - first, width)


def _initial(array: Tensor, layout: PackedOrder) -> Tensor:
    return array.span(0, layout.batch, *array.shape[1:])


def _joined(recorder: CommandRecorder, biases: Sequence[Tensor | None], width: int) -> Tensor:
    """The directions' biases one after another, with zeros for any that is missing."""
    if len(biases) == 1 and biases[0] is not None:
        return recorder.contiguous(biases[0])
    joined = zeros(len(biases) * width, device=recorder.device)
    for index, bias in enumerate(biases):
        if bias is not None:
            recorder.move(bias, joined.span(index * width, width))
    return joined


def _record_recurrence(recorder: CommandRecorder, recurrence: Recurrence) -> None:
    if shares := fitting_shares(recorder.device, recurrence):
        record_persistent(recorder, recurrence, shares)
    else:
        record_steps(recorder, recurrence)


def record_layer(
    recorder: CommandRecorder,
    kind: str,
    layout: PackedOrder,
    directions: Sequence[Direction],
    input: Tensor,
    initial: Sequence[Tensor],
    first_step_bias: bool = True,
) -> LayerPass:
    """`initial` has h, and an LSTM's c, each [directions, batch, hidden size]."""
    size, count = directions[0].w_hh.shape[1], len(directions)
    rows, width = layout.batch + layout.total, GATES[kind] * size
    gates, hidden = recorder.empty((rows, count, width)), recorder.empty((rows, count, size))
    cells = recorder.empty(hidden.shape) if kind in ("lstm", "gru") else None
    result = LayerPass(kind, layout, directions, first_step_bias, input, gates, hidden, cells)

    in_order = _after(gates, layout.batch)
    projections = recorder.empty(in_order.shape) if count == 2 else in_order
    epilogue = Epilogue(bias=_joined(recorder, [each.b_ih for each in directions], width))
    weights = [each.w_ih for each in directions]
    record_matmul(recorder, input, weights, projections, label="input_projection", epilogue=epilogue)
    if count == 2:
        layout.reorder(recorder, projections, in_order)
    for state, array in zip(initial, result.states, strict=True):
        record_gather(recorder, state, layout.to_initial, _initial(array, layout))
    hidden_bias = _joined(recorder, [each.b_hh for each in directions], width)
    arrays = {"gates": gates, "hidden": hidden, "cells": cells}
    extras = {"hidden_bias": hidden_bias, "first_step_bias": float(first_step_bias)}
    _record_recurrence(recorder, Recurrence(kind, layout, [each.w_hh for each in directions], arrays, extras))
    return result


def record_final_states(recorder: CommandRecorder, done: LayerPass, outputs: Sequence[Tensor]) -> None:
    for array, output in zip(done.states, outputs, strict=True):
        record_gather(recorder, array, done.layout.from_final, output)


def _trained(matrix: Matrix) -> Strided:
    assert isinstance(matrix, Strided)
    return matrix


def record_layer_backward(
    recorder: CommandRecorder,
    done: LayerPass,
    grad_output: Tensor,
    grad_final: Sequence[Tensor],
    grad_initial: Sequence[Tensor],
) -> tuple[Tensor, list[list[Tensor]]]:
    """Fill `grad_initial`. Return the input's gradient, and for each direction those of w_ih, w_hh, b_ih and b_hh."""
    layout, kind, (_, count, size), width = done.layout, done.kind, done.hidden.shape, done.gates.shape[2]
    grad_states = [recorder.empty(done.hidden.shape) for _ in done.states]
    layout.reorder(recorder, grad_output, _after(grad_states[0], layout.batch))
    recorder.move(zeros((layout.batch, count, size), device=recorder.device), _initial(grad_states[0], layout))
    for index, (final, array) in enumerate(zip(grad_final, grad_states, strict=True)):
        record_gather(recorder, final, layout.to_final, array, add=index == 0)

    grad_gates = recorder.empty(done.gates.shape)
    grad_recurrent = recorder.empty(done.gates.shape) if kind == "gru" else None
    arrays = {
        "gates": done.gates,
        "hidden": done.hidden if kind == "gru" else None,
        "cells": done.cells,
        "grad_hidden": grad_states[0],
        "grad_cells": grad_states[1] if kind == "lstm" else None,
        "grad_gates": grad_gates,
        "grad_recurrent": grad_recurrent,
    }
    transposes = [_trained(each.w_hh).T for each in done.directions]
    _record_recurrence(recorder, Recurrence(kind, layout, transposes, arrays, {}, is_backward=True))
    for array, output in zip(grad_states, grad_initial, strict=True):
        record_gather(recorder, _initial(array, layout), layout.from_initial, output)

    recurrent = grad_gates if grad_recurrent is None else grad_recurrent
    from_input, from_hidden = _after(grad_gates, layout.batch), _after(recurrent, layout.batch)
    biased = _after(recurrent, layout.batch * (1 if done.first_step_bias else 2))
    bias_sums = []
    if done.directions[0].b_ih is not None:
        input_sums = record_column_sum(recorder, from_input)
        are_alike = grad_recurrent is None and done.first_step_bias
        bias_sums = [input_sums, input_sums if are_alike else record_column_sum(recorder, biased)]
    if count == 2:
        from_input = layout.reorder(recorder, from_input, recorder.empty(from_input.shape))
    previous = record_gather(recorder, done.hidden, layout.previous, recorder.empty((layout.total, count * size)))

    grad_input, grads = recorder.empty(done.input.shape), []
    for index, direction in enumerate(done.directions):
        own = index * width, (index + 1) * width
        slopes, states = (
            Strided.of(from_input).columns(*own),
            Strided.of(previous).columns(index * size, (index + 1) * size),
        )
        grad_w_ih = record_matmul_backward(
            recorder, slopes, done.input, _trained(direction.w_ih), grad_input, index > 0
        )
        grad_w_hh = recorder.empty((width, size))
        record_long_matmul(recorder, Strided.of(from_hidden).columns(*own).T, states.T, grad_w_hh, "grad_weight")
        grad_biases = [recorder.empty(width) for _ in bias_sums]
        for sums, grad_bias in zip(bias_sums, grad_biases, strict=True):
            recorder.move(sums.span(own[0], width), grad_bias)
        grads.append([grad_w_ih, grad_w_hh, *grad_biases])
    return grad_input, grads
