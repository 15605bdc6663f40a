"""RNN, LSTM and GRU."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, Generic, TypeVar, cast

import numpy as np
from numpy.typing import ArrayLike

from gpuffn import checks
from gpuffn.checks import Array
from gpuffn.errors import ArgumentError, ArgumentTypeError
from gpuffn.kernels.operands import Operand
from gpuffn.kernels.rnn.recurrence import GATES
from gpuffn.nn.layer import Initializer, Layer
from gpuffn.nn.module import DropoutKey
from gpuffn.nn.recurrent_batch import RecurrentBatch
from gpuffn.ops.common import float_operand
from gpuffn.ops.recurrent import Weights, recurrent_layer
from gpuffn.ops.shapes import concat
from gpuffn.ops.widening import widened
from gpuffn.runtime.device import Device
from gpuffn.runtime.op import recording
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import FLOATS, Tensor, require_tensor, tensor, zeros

State = TypeVar("State")
_PARTS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr")


class _Recurrent(Layer, Generic[State]):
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
        proj_size: int = 0,
        *,
        skip_input: bool = False,
        first_step_bias: bool = True,
        key: ArrayLike | None = None,
        device: Device | None = None,
    ) -> None:
        self.input_size = checks.integer("input_size", input_size)
        self.hidden_size = checks.integer("hidden_size", hidden_size)
        self.num_layers = checks.integer("num_layers", num_layers)
        self.dropout = checks.real("dropout", dropout, 0.0, 1.0)
        self.proj_size = checks.integer("proj_size", proj_size, 0, hidden_size - 1 if self.kind == "lstm" else 0)
        self.batch_first, self.first_step_bias = bool(batch_first), first_step_bias
        self._suffixes = ("", "_reverse") if bidirectional else ("",)
        if skip_input and input_size != hidden_size:
            raise ArgumentError(f"skip_input needs input_size = hidden_size, got {input_size} and {hidden_size}")
        super().__init__(device)
        initial, width, size = Initializer(key, self.device), GATES[self.kind] * hidden_size, proj_size or hidden_size
        for layer in range(num_layers):
            inputs = size * len(self._suffixes) if layer else input_size
            shapes = [
                (width, inputs),
                (width, size),
                bias and (width,),
                bias and (width,),
                proj_size and (size, hidden_size),
            ]
            for suffix in self._suffixes:
                for part, shape in zip(_PARTS, shapes, strict=True):
                    if skip_input and layer == 0 and part == "weight_ih":  # the input goes to every gate as it is
                        identity = np.tile(np.eye(hidden_size), (GATES[self.kind], 1))
                        setattr(self, f"{part}_l{layer}{suffix}", tensor(identity, device=self.device))
                    elif isinstance(shape, tuple):
                        setattr(self, f"{part}_l{layer}{suffix}", initial.uniform(shape, hidden_size))
        self.dropout_key = DropoutKey(initial.key(), self.device)

    def _directions(self, layer: int) -> list[Weights]:
        named: dict[str, Any] = vars(self)
        return [Weights._make(named.get(f"{part}_l{layer}{suffix}") for part in _PARTS) for suffix in self._suffixes]

    def _parts(self, name: str, state: Any) -> Sequence[Operand | None]:
        """h, and an LSTM's c."""
        if self.kind != "lstm":
            return [state]
        if state is not None and not (isinstance(state, tuple | list) and len(state) == 2):
            raise ArgumentTypeError(f"{name} must be a pair (h, c) for an LSTM, got {type(state).__name__}")
        return state or (None, None)

    def _initial(self, h0: object, batch: RecurrentBatch) -> list[Tensor]:
        states = []
        for part, size in zip(
            self._parts("h0", h0), (self.proj_size or self.hidden_size, self.hidden_size), strict=False
        ):
            shape = self.num_layers * len(self._suffixes), *batch.state_shape, size
            states.append(zeros(shape, device=self.device) if part is None else float_operand("h0", part))
            checks.same_shape("h0", states[-1].shape, shape)
        return states

    def _as_given(self, states: Sequence[Tensor]) -> State:
        return cast(State, tuple(states) if self.kind == "lstm" else states[0])

    def _forward(
        self, x: Tensor, initial: list[Tensor], batch: RecurrentBatch, key: Operand | None, is_biased: bool
    ) -> list[Tensor]:
        shape = self.num_layers, len(self._suffixes), batch.layout.batch
        values = batch.pack(widened(x))
        by_layer = [widened(state).reshape(*shape, state.shape[-1]) for state in initial]
        finals = []
        for layer in range(self.num_layers):
            if layer and self.dropout and self.training:
                stream = self.dropout_key.used() if key is None else key
                advances = key is None and layer == self.num_layers - 1
                values = batch.dropout(values, self.dropout, stream, layer - 1, advances)
            states = [state[layer] for state in by_layer]
            values, *final = recurrent_layer(
                self.kind, batch.layout, self._directions(layer), values, states, is_biased
            )
            finals.append(final)
        joined = [concat(parts) if len(parts) > 1 else parts[0] for parts in zip(*finals, strict=True)]
        return [batch.unpack(values), *(each.reshape(state.shape) for each, state in zip(joined, initial, strict=True))]

    def __call__(
        self,
        x: Operand,
        h0: Operand | tuple[Operand, Operand] | None = None,
        lengths: Operand | None = None,
        *,
        batch_sizes: Operand | None = None,
        key: Operand | None = None,
        recorder: CommandRecorder | None = None,
    ) -> tuple[Tensor, State]:
        """The last layer's output, with 0 in the padding, and the final state.

        In training mode each call, and each replay of one, draws new masks between the layers, unless it has a `key`.
        """

        def work(_: CommandRecorder) -> Sequence[Tensor]:
            input = (
                require_tensor("x", x, self.device, *FLOATS, views=True)
                if isinstance(x, Tensor)
                else tensor(x, "f32", device=self.device)
            )
            batch = RecurrentBatch(input, self.batch_first, len(self._suffixes), lengths, batch_sizes)
            checks.same_shape("x", input.shape, (*batch.leading_shape, self.input_size))
            initial, is_biased = self._initial(h0, batch), self.first_step_bias or h0 is not None
            return self._taped([input, *initial], lambda: self._forward(input, initial, batch, key, is_biased))

        output, *final = recording(recorder, self.device, self.kind, work)
        return output, self._as_given(final)

    def backward(
        self,
        grad_output: Operand,
        grad_h_n: Operand | tuple[Operand | None, Operand | None] | None = None,
        *,
        recorder: CommandRecorder | None = None,
    ) -> tuple[Tensor, State]:
        """The gradients of the last call's input and initial state. Those of the parameters go into `grads`."""
        states = dict(zip(("grad_h_n", "grad_h_n's c"), self._parts("grad_h_n", grad_h_n), strict=False))
        grad_x, *grad_initial = self._backward({"grad_output": grad_output, **states}, recorder)
        return grad_x, self._as_given(grad_initial)

    def _flat_names(self) -> list[str]:
        names = (
            f"{kind}_{side}_l{layer}{suffix}"
            for kind in ("weight", "bias")
            for layer in range(self.num_layers)
            for side in ("ih", "hh", "hr")
            for suffix in self._suffixes
        )
        return [name for name in names if name in self._weights()]

    def flat_weights(self) -> Array:
        """MIOpen's order: by layer, the input then the hidden matrices of both directions; then the biases likewise."""
        state = self.state_dict()
        return np.concatenate([state[name].ravel() for name in self._flat_names()])

    def load_flat_weights(self, array: ArrayLike) -> None:
        """Set every weight from one array, in the order of `flat_weights`."""
        shapes = {name: getattr(self, name).shape for name in self._flat_names()}
        values = array if isinstance(array, Tensor) else checks.array("array", array)
        bounds = [0, *itertools.accumulate(map(math.prod, shapes.values()))]
        checks.same_shape("array", values.shape, (bounds[-1],))
        pieces = zip(shapes.items(), itertools.pairwise(bounds), strict=True)
        self.load_state_dict({name: values[start:stop].reshape(shape) for (name, shape), (start, stop) in pieces})


class RNN(_Recurrent[Tensor]):
    """`torch.nn.RNN`."""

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
        *,
        skip_input: bool = False,
        first_step_bias: bool = True,
        key: ArrayLike | None = None,
        device: Device | None = None,
    ) -> None:
        self.kind = checks.choice("nonlinearity", nonlinearity, ("tanh", "relu"))
        shared = input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional
        super().__init__(*shared, skip_input=skip_input, first_step_bias=first_step_bias, key=key, device=device)


class LSTM(_Recurrent[tuple[Tensor, Tensor]]):
    """`torch.nn.LSTM`. Its states are pairs (h, c)."""

    kind = "lstm"


class GRU(_Recurrent[Tensor]):
    """`torch.nn.GRU`."""

    kind = "gru"
