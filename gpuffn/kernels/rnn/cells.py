"""Single steps, as PyTorch's RNNCell, LSTMCell and GRUCell take them. A state of None is zeros."""

from collections.abc import Sequence

import numpy as np

from gpuffn import checks
from gpuffn.errors import ArgumentTypeError
from gpuffn.kernels.matmul import require_columns
from gpuffn.kernels.operands import Operand, WeightOperand, as_floats, as_rows
from gpuffn.kernels.rnn.layer import Direction, record_final_states, record_layer
from gpuffn.kernels.rnn.order import PackedOrder
from gpuffn.kernels.rnn.recurrence import GATES
from gpuffn.runtime.device import Device
from gpuffn.runtime.op import op
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import Tensor, zeros
from gpuffn.runtime.weight import as_matrix


def checked_states(name: str, kind: str, state: object, shape: tuple[int, ...], device: Device) -> list[Tensor]:
    """h, and an LSTM's c, with zeros for what is None."""
    parts: Sequence[object] = [state]
    if kind == "lstm":
        if state is not None and not (isinstance(state, tuple | list) and len(state) == 2):
            raise ArgumentTypeError(f"{name} must be a pair (h, c) for an LSTM, got {type(state).__name__}")
        parts = state or (None, None)
    return [zeros(shape, device=device) if part is None else as_floats(name, part, device, shape) for part in parts]


def _record_cell(
    recorder: CommandRecorder,
    kind: str,
    input: Operand,
    state: object,
    weights: Sequence[object],
    biases: Sequence[object],
) -> list[Tensor]:
    device = recorder.device
    input, batch, _ = as_rows("input", input, device)
    w_ih, w_hh = as_matrix("w_ih", weights[0], device), as_matrix("w_hh", weights[1], device)
    size, width = w_hh.shape[1], GATES[kind] * w_hh.shape[1]
    require_columns("w_ih", w_ih, input)
    checks.same_shape("w_hh", w_hh.shape, (width, size))
    checks.same_shape("w_ih", w_ih.shape, (width, input.shape[-1]))
    b_ih, b_hh = (
        None if bias is None else as_floats(name, bias, device, (width,), ("f32",))
        for name, bias in zip(("b_ih", "b_hh"), biases, strict=True)
    )
    states = checked_states("state", kind, state, (*input.shape[:-1], size), device)
    outputs = [recorder.empty(state.shape) for state in states]
    if batch:
        layout = PackedOrder(device, np.ones(batch, np.int64), 1)
        done = record_layer(recorder, kind, layout, [Direction(w_ih, w_hh, b_ih, b_hh)], input, states)
        record_final_states(recorder, done, outputs)
    return outputs


@op
def record_rnn_cell(
    recorder: CommandRecorder,
    input: Operand,
    state: Operand | None,
    w_ih: WeightOperand,
    w_hh: WeightOperand,
    b_ih: Operand | None = None,
    b_hh: Operand | None = None,
    *,
    nonlinearity: str = "tanh",
) -> Tensor:
    """One step of `torch.nn.RNNCell`: the next state. A state of None is zeros."""
    kind = checks.choice("nonlinearity", nonlinearity, ("tanh", "relu"))
    return _record_cell(recorder, kind, input, state, (w_ih, w_hh), (b_ih, b_hh))[0]


@op
def record_lstm_cell(
    recorder: CommandRecorder,
    input: Operand,
    state: tuple[Operand, Operand] | None,
    w_ih: WeightOperand,
    w_hh: WeightOperand,
    b_ih: Operand | None = None,
    b_hh: Operand | None = None,
) -> tuple[Tensor, Tensor]:
    """One step of `torch.nn.LSTMCell`: the next pair (h, c). A state of None is zeros."""
    hidden, cell = _record_cell(recorder, "lstm", input, state, (w_ih, w_hh), (b_ih, b_hh))
    return hidden, cell


@op
def record_gru_cell(
    recorder: CommandRecorder,
    input: Operand,
    state: Operand | None,
    w_ih: WeightOperand,
    w_hh: WeightOperand,
    b_ih: Operand | None = None,
    b_hh: Operand | None = None,
) -> Tensor:
    """One step of `torch.nn.GRUCell`: the next state. A state of None is zeros."""
    return _record_cell(recorder, "gru", input, state, (w_ih, w_hh), (b_ih, b_hh))[0]
