"""RNN, LSTM and GRU."""

import math
from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, TypeVar, cast

import numpy as np
from numpy.typing import ArrayLike

from gpuffn import checks
from gpuffn.checks import Array
from gpuffn.errors import ArgumentError
from gpuffn.kernels.operands import Operand, as_floats
from gpuffn.kernels.rnn.cells import checked_states
from gpuffn.kernels.rnn.layer import Direction, LayerPass, record_final_states, record_layer, record_layer_backward
from gpuffn.kernels.rnn.steps import GATES
from gpuffn.kernels.threefry import as_key, record_dropout
from gpuffn.nn.batches import Batch
from gpuffn.nn.module import Module
from gpuffn.runtime.device import Device
from gpuffn.runtime.op import recording
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import Tensor, as_tensor, tensor
from gpuffn.runtime.weight import as_matrix

State = TypeVar("State")
_PARTS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")


class _Call(NamedTuple):
    batch: Batch
    passes: list[LayerPass]
    key: Tensor | None


class _Recurrent(Module, Generic[State]):
    """PyTorch's layers, and from MIOpen `skip_input`, the flat weights and `first_step_bias=False`."""

    kind: str

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        skip_input: bool = False,
        *,
        first_step_bias: bool = True,
        key: ArrayLike | None = None,
        device: Device | None = None,
    ) -> None:
        self.input_size = checks.integer("input_size", input_size)
        self.hidden_size = checks.integer("hidden_size", hidden_size)
        self.num_layers = checks.integer("num_layers", num_layers)
        self.dropout = checks.real("dropout", dropout, 0.0, 1.0)
        self.batch_first, self.first_step_bias = bool(batch_first), first_step_bias
        self._suffixes = ("", "_reverse") if bidirectional else ("",)
        if skip_input and input_size != hidden_size:
            raise ArgumentError(f"skip_input needs input_size = hidden_size, got {input_size} and {hidden_size}")
        super().__init__(key, device)
        width = GATES[self.kind] * hidden_size
        # The input goes to every gate as it is.
        self._identity = (
            tensor(np.tile(np.eye(hidden_size), (GATES[self.kind], 1)), device=self.device) if skip_input else None
        )
        for layer in range(num_layers):
            inputs = hidden_size * len(self._suffixes) if layer else input_size
            shapes = [(width, inputs), (width, hidden_size), (width,), (width,)][: 4 if bias else 2]
            for suffix in self._suffixes:
                for part, shape in zip(_PARTS, shapes, strict=False):
                    if not (skip_input and layer == 0 and part == "weight_ih"):
                        self._add_uniform(f"{part}_l{layer}{suffix}", shape, hidden_size)

    def _directions(self, layer: int) -> list[Direction]:
        directions = []
        for suffix in self._suffixes:
            w_ih, w_hh, b_ih, b_hh = (cast(Any, self._parameters.get(f"{part}_l{layer}{suffix}")) for part in _PARTS)
            matrices = (
                as_matrix("weight_ih", w_ih or self._identity, self.device),
                as_matrix("weight_hh", w_hh, self.device),
            )
            directions.append(Direction(*matrices, b_ih, b_hh))
        return directions

    def _states(self, name: str, state: object, batch: Batch) -> list[Tensor]:
        shape = self.num_layers * len(self._suffixes), *batch.state_shape, self.hidden_size
        return checked_states(name, self.kind, state, shape, self.device)

    def _of_layer(self, states: Sequence[Tensor], layer: int) -> list[Tensor]:
        size = states[0].size // self.num_layers
        return [state.span(layer * size, size) for state in states]

    def _as_given(self, states: Sequence[Tensor]) -> State:
        return cast(State, tuple(states) if self.kind == "lstm" else states[0])

    def __call__(
        self,
        x: Operand,
        h0: Operand | tuple[Operand, Operand] | None = None,
        lengths: ArrayLike | None = None,
        *,
        batch_sizes: ArrayLike | None = None,
        key: Operand | None = None,
        recorder: CommandRecorder | None = None,
    ) -> tuple[Tensor, State]:
        """The last layer's output, with 0 in the padding, and the final state. Dropout acts only with a `key`."""
        with recording(recorder, self.device, self.kind) as active:
            x = as_tensor("x", x, self.device, "f32")
            batch = Batch(x, self.batch_first, len(self._suffixes), lengths, batch_sizes)
            checks.same_shape("x", x.shape, (*batch.leading_shape, self.input_size))
            initial = self._states("h0", h0, batch)
            final = [active.empty(state.shape) for state in initial]
            own_key = None
            if key is not None and self.dropout:
                own_key = active.empty(2, "u32")  # backward needs this value, whatever becomes of the caller's
                active.copy(as_key(key, self.device), own_key)
            values, passes = batch.pack(active, x), []
            for layer in range(self.num_layers):
                if layer and own_key:
                    values = record_dropout(active, values, own_key, layer - 1, self.dropout)
                states, biased = self._of_layer(initial, layer), self.first_step_bias or h0 is not None
                passes.append(
                    record_layer(active, self.kind, batch.layout, self._directions(layer), values, states, biased)
                )
                record_final_states(active, passes[-1], self._of_layer(final, layer))
                values = passes[-1].output(active)
            output = batch.unpack(active, values)
        self._saved = _Call(batch, passes, own_key)
        return output, self._as_given(final)

    def backward(
        self,
        grad_output: Operand,
        grad_h_n: Operand | tuple[Operand | None, Operand | None] | None = None,
        *,
        recorder: CommandRecorder | None = None,
    ) -> tuple[Tensor, State]:
        """The gradients of the last call's input and initial state. Those of the parameters go into `grads`."""
        batch, passes, key = self._last_call()
        grads: dict[str, Tensor] = {}
        with recording(recorder, self.device, f"{self.kind}_backward") as active:
            shape = *batch.leading_shape, len(self._suffixes) * self.hidden_size
            values = batch.pack(active, as_floats("grad_output", grad_output, self.device, shape, ("f32",)))
            final = self._states("grad_h_n", grad_h_n, batch)
            initial = [active.empty(state.shape) for state in final]
            for layer in reversed(range(self.num_layers)):
                states = self._of_layer(final, layer), self._of_layer(initial, layer)
                values, by_direction = record_layer_backward(active, passes[layer], values, *states)
                for suffix, tensors in zip(self._suffixes, by_direction, strict=True):
                    grads |= {f"{part}_l{layer}{suffix}": grad for part, grad in zip(_PARTS, tensors, strict=False)}
                if layer and key:
                    values = record_dropout(active, values, key, layer - 1, self.dropout)
            grad_x = batch.unpack(active, values)
        self.grads = {name: grads[name] for name in self._parameters}
        return grad_x, self._as_given(initial)

    def _flat_names(self) -> list[str]:
        names = (
            f"{kind}_{side}_l{layer}{suffix}"
            for kind in ("weight", "bias")
            for layer in range(self.num_layers)
            for side in ("ih", "hh")
            for suffix in self._suffixes
        )
        return [name for name in names if name in self._parameters]

    def flat_weights(self) -> Array:
        """MIOpen's order: by layer, the input then the hidden matrices of both directions; then the biases likewise."""
        state = self.state_dict()
        return np.concatenate([state[name].ravel() for name in self._flat_names()])

    def load_flat_weights(self, array: ArrayLike) -> None:
        shapes = {name: self._parameters[name].shape for name in self._flat_names()}
        values, ends = checks.array("array", array), np.cumsum([math.prod(shape) for shape in shapes.values()])
        checks.same_shape("array", values.shape, (int(ends[-1]),))
        pieces = zip(shapes.items(), np.split(values, ends[:-1]), strict=True)
        self.load_state_dict({name: piece.reshape(shape) for (name, shape), piece in pieces})


class RNN(_Recurrent[Tensor]):
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        skip_input: bool = False,
        *,
        first_step_bias: bool = True,
        key: ArrayLike | None = None,
        device: Device | None = None,
    ) -> None:
        self.kind = checks.choice("nonlinearity", nonlinearity, ("tanh", "relu"))
        shared = input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional, skip_input
        super().__init__(*shared, first_step_bias=first_step_bias, key=key, device=device)


class LSTM(_Recurrent[tuple[Tensor, Tensor]]):
    kind = "lstm"


class GRU(_Recurrent[Tensor]):
    kind = "gru"
