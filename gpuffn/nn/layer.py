"""What the built-in layers add to a module: initial weights, `recorder=`, and a `backward` of their own."""

import secrets
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

from numpy.typing import ArrayLike

from gpuffn import checks, random
from gpuffn.errors import StateError
from gpuffn.kernels.operands import Operand
from gpuffn.nn.module import Module, Parameter
from gpuffn.nn.placeholders import Placeholder, is_sizing
from gpuffn.ops.checkpoint import is_checkpointed
from gpuffn.ops.common import float_operand
from gpuffn.ops.gradients import backpropagate, owned
from gpuffn.ops.widening import widened
from gpuffn.runtime.device import Device, resolve_device
from gpuffn.runtime.op import recording, submitted
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tape import Tape
from gpuffn.runtime.tensor import Tensor


class Initializer:
    """Parameters start as PyTorch's do. Each is drawn by Threefry from `key`; with none, from a new random key."""

    def __init__(self, key: ArrayLike | None, device: Device) -> None:
        self._key = key
        self._device = device
        self._count = 0

    def key(self) -> Any:
        """The next of its keys."""
        if self._key is None:
            self._key = random.key(secrets.randbits(64))
        key = self._key
        index = self._count
        self._count += 1
        if isinstance(key, Tensor):
            return submitted(key.device, "initialize", lambda _: random.fold_in(key, index))
        return random.fold_in(key, index)

    def _drawn(self, shape: tuple[int, ...], draw: Callable[[ArrayLike], Tensor]) -> Parameter:
        if is_sizing():
            return cast(Parameter, Placeholder(shape))
        key = self.key()
        # Not in the open recorder, whose every replay would draw them again.
        return Parameter.of(submitted(self._device, "initialize", lambda _: draw(key)))

    def uniform(self, shape: tuple[int, ...], fan_in: int) -> Parameter:
        return self._drawn(shape, lambda key: random.uniform(key, shape, -(fan_in**-0.5), fan_in**-0.5))

    def normal(self, shape: tuple[int, ...]) -> Parameter:
        return self._drawn(shape, lambda key: random.normal(key, shape))


class _Call(NamedTuple):
    tape: Tape
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    parameters: Sequence[tuple[str, Parameter]]

    def __deepcopy__(self, memo: dict[int, Any]) -> None:
        """A copy of a layer has not been called."""


class Layer(Module):
    precision = "exact"
    """That of its products, as in `gf.linear`."""
    exact = False
    """A model's precision does not apply to it."""

    def __init__(self, device: Device | None) -> None:
        # A layer that is built from sizes gets its device with its weights.
        self.device = cast(Device, None) if is_sizing() else resolve_device(device)
        self.grads: dict[str, Tensor] = {}
        """After `backward`, in the order of `parameters`."""
        self._last_call: _Call | None = None

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "training" and not value:
            self._last_call = None
        super().__setattr__(name, value)

    def _taped(self, inputs: Sequence[Tensor], forward: Callable[[], Sequence[Tensor]]) -> Sequence[Tensor]:
        """Call `forward`. In training mode, keep its tape for `backward`."""
        self._last_call = None
        if not self.training or is_checkpointed():
            return forward()
        parameters = self.named_parameters()
        tape = Tape([*(each for each in inputs if each.is_float), *(each for _, each in parameters)])
        self._last_call = call = _Call(tape, inputs, tape.run(forward), parameters)
        return call.outputs

    def _apply(self, input: Operand, recorder: CommandRecorder | None, forward: Callable[[Tensor], Tensor]) -> Tensor:
        def work(_: CommandRecorder) -> Tensor:
            x = float_operand("input", input)
            return self._taped([x], lambda: [forward(x)])[0]

        return recording(recorder, self.device, type(self).__name__.lower(), work)

    def _backward(self, grads: dict[str, Operand | None], recorder: CommandRecorder | None) -> list[Tensor]:
        """From the gradients of the last call's outputs, by their arguments' names, to those of its inputs."""
        if self._last_call is None:
            raise StateError(
                f"{type(self).__name__}.backward needs a forward call first, in training mode and outside `checkpoint`"
            )
        tape, inputs, outputs, parameters = self._last_call
        if [each.memory for _, each in parameters] != [each.memory for each in self.parameters()]:
            raise StateError(f"{type(self).__name__}.backward needs a forward call since its parameters were replaced")
        tensors = [*inputs, *(each for _, each in parameters)]

        def work(_: CommandRecorder) -> list[Tensor]:
            seeds = []
            for (name, given), output in zip(grads.items(), outputs, strict=True):
                if given is not None:
                    checks.same_shape(name, (grad := float_operand(name, given)).shape, output.shape)
                    seeds.append((output, widened(grad)))
            return owned(backpropagate(tape, seeds, tensors), tensors)

        found = recording(recorder, self.device, f"{type(self).__name__.lower()}_backward", work)
        self.grads = {name: grad for (name, _), grad in zip(parameters, found[len(inputs) :], strict=True)}
        return found[: len(inputs)]


class FeedForward(Layer):
    """A layer of one input and one output."""

    def backward(self, grad_output: Operand, *, recorder: CommandRecorder | None = None) -> Tensor:
        """The gradient of the last call's input. Those of the parameters go into `grads`."""
        return self._backward({"grad_output": grad_output}, recorder)[0]
