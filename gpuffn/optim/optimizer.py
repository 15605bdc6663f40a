"""What the optimizers share. All that a step reads is in tensors, so a captured step follows every change."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from gpuffn import checks
from gpuffn.checks import Array
from gpuffn.errors import ArgumentError, ArgumentTypeError
from gpuffn.kernels.operands import Operand, as_floats
from gpuffn.runtime.elementwise import record_elementwise
from gpuffn.runtime.op import recording
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import Tensor, convert, require_tensor, tensor, zeros


def checked_pair(name: str, pair: object) -> tuple[float, float]:
    if not isinstance(pair, Sequence) or len(pair) != 2:
        raise ArgumentTypeError(f"{name} must be a pair of numbers, got {pair!r}")
    return checks.real(name, pair[0]), checks.real(name, pair[1])


def gradient_list(grads: object) -> list[Any]:
    if isinstance(grads, Mapping | Tensor) or not isinstance(grads, Iterable):
        raise ArgumentTypeError(f"grads must be a list, in the order of the parameters, got {type(grads).__name__}")
    return list(grads)


class Optimizer(ABC):
    _STATE: ClassVar[tuple[str, ...]]
    """PyTorch's names for the tensors that are kept for each parameter."""

    def __init__(self, params: Iterable[Tensor], group: Mapping[str, Any]) -> None:
        self._group = self._checked_group(group)
        self.params = list(params) if isinstance(params, Iterable) and not isinstance(params, Tensor) else []
        if not self.params or not isinstance(self.params[0], Tensor):
            raise ArgumentTypeError(f"params must be a list of f32 tensors that is not empty, got {params!r:.80}")
        self.device = self.params[0].device
        for index, param in enumerate(self.params):
            require_tensor(f"params[{index}]", param, self.device, "f32")
        if len({param.memory for param in self.params}) < len(self.params):
            raise ArgumentError("params must be distinct tensors, got one twice")
        self._leases = [param.memory.leased() for param in self.params]
        self._settings = tensor(self._packed_settings(), "f32", device=self.device)
        self._steps = zeros(len(self.params), "u32", device=self.device)
        self._state = [
            [tensor(values, device=self.device) for values in self._fresh_state(param.shape, self._group)]
            for param in self.params
        ]

    @abstractmethod
    def _checked_group(self, group: Mapping[str, Any]) -> dict[str, Any]: ...

    @abstractmethod
    def _packed_settings(self) -> list[float]:
        """As the kernel reads them."""

    @abstractmethod
    def _fresh_state(self, shape: tuple[int, ...], group: Mapping[str, Any]) -> list[Array]: ...

    @abstractmethod
    def _update(self, recorder: CommandRecorder, index: int, grad: Tensor) -> None: ...

    def _set_group(self, group: Mapping[str, Any]) -> None:
        self._group = self._checked_group(group)
        self._settings.write(self._packed_settings())

    def step(self, grads: Iterable[Operand | None], *, recorder: CommandRecorder | None = None) -> None:
        """Update every parameter, in one recording. `grads` are in their order; None leaves one as it is."""
        given = gradient_list(grads)
        if len(given) != len(self.params):
            raise ArgumentError(
                f"grads must have one gradient for each of {len(self.params)} parameters, got {len(given)}"
            )

        def work(active: CommandRecorder) -> None:
            taken = tensor([grad is not None for grad in given], device=self.device)
            counted = record_elementwise(
                active, "count_steps", "a + b", [self._steps, taken], active.empty(len(given), "u32")
            )
            active.copy(counted, self._steps)
            for index, (param, grad) in enumerate(zip(self.params, given, strict=True)):
                if grad is not None:
                    self._leases[index].require_submitted(f"params[{index}]")
                    self._update(active, index, as_floats("grad", grad, self.device, param.shape))

        recording(recorder, self.device, type(self).__name__.lower(), work)

    def state_dict(self) -> dict[str, Any]:
        """PyTorch's layout, with NumPy arrays."""
        state = {
            index: {"step": np.float32(steps)}
            | {name: each.numpy() for name, each in zip(self._STATE, self._state[index], strict=True)}
            for index, steps in enumerate(self._steps.numpy())
            if steps
        }
        return {"state": state, "param_groups": [{**self._group, "params": list(range(len(self.params)))}]}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Takes PyTorch's too. Nothing changes unless all of it fits."""
        try:
            (stored,), state = state_dict["param_groups"], state_dict["state"]
            group, keys = self._checked_group(stored), stored["params"]
            if (
                len(keys) != len(self.params)
                or set(state) - set(keys)
                or stored.get("maximize")
                or stored.get("amsgrad")
            ):
                raise ArgumentError(
                    f"state_dict must be for {len(self.params)} parameters, without maximize or amsgrad, got {len(keys)}"
                )
            steps = convert("step", [int(state[key]["step"]) if state.get(key) else 0 for key in keys], "u32")
            arrays = [self._loaded(index, state.get(key), group) for index, key in enumerate(keys)]
        except ArgumentError:
            raise
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise ArgumentError(
                f"state_dict must be {type(self).__name__}'s, with one parameter group, got one with {error!r}"
            ) from error
        self._steps.write(steps)  # it refuses while a step is being recorded
        self._set_group(group)
        for tensors, values in zip(self._state, arrays, strict=True):
            for each, new in zip(tensors, values, strict=True):
                each.write(new)

    def _loaded(self, index: int, entry: Mapping[str, Any] | None, group: Mapping[str, Any]) -> list[Array]:
        shape = self.params[index].shape
        if not entry:
            return self._fresh_state(shape, group)
        arrays = [convert(f"state {index}'s {name}", entry[name], "f32") for name in self._STATE]
        for name, values in zip(self._STATE, arrays, strict=True):
            checks.same_shape(f"state {index}'s {name}", values.shape, shape)
        return arrays
