"""A parameter group. All that its step reads is in tensors, so a captured step follows every change."""

from abc import ABC, abstractmethod
from collections.abc import Container, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from gpuffn import checks
from gpuffn.checks import Array
from gpuffn.data_types import FLOAT32
from gpuffn.errors import ArgumentError, ArgumentTypeError
from gpuffn.kernels.operands import as_floats
from gpuffn.kernels.optim.update import record_update
from gpuffn.optim.state import State
from gpuffn.runtime.device import Device
from gpuffn.runtime.memory import Memory
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import Tensor, convert


def checked_pair(name: str, pair: object) -> tuple[float, float]:
    if not isinstance(pair, Sequence) or len(pair) != 2:
        raise ArgumentTypeError(f"{name} must be a pair of numbers, got {pair!r}")
    return checks.real(name, pair[0]), checks.real(name, pair[1])


def is_plain(grad: object, device: Device) -> bool:
    """Whether a kernel takes the gradient as it is. The full checks would be most of a step's time on the host."""
    return isinstance(grad, Tensor) and grad.dtype is FLOAT32 and grad.memory.device is device and grad.is_contiguous


class Loaded(NamedTuple):
    """A group's part of a state dict, after its checks."""

    options: dict[str, Any]
    steps: Array
    state: list[list[Array]]


class Group(MutableMapping[str, Any], ABC):
    """Some parameters with their options, as a dict. Setting an option takes effect at the next step or replay."""

    RULE: ClassVar[str]
    """The name of its arithmetic's file in shaders/optim."""
    STATE: ClassVar[tuple[str, ...]]
    """PyTorch's names for the tensors that are kept for each parameter."""
    HAS_STEP: ClassVar[bool] = True
    """Whether PyTorch's state also has the count of steps."""

    def __init__(self, params: list[Tensor], options: Mapping[str, Any], device: Device) -> None:
        self.params = params
        self._options = {**options, **self._checked(options)}
        self._leases = [param.memory.leased() for param in params]
        self._state = State(device, self.RULE, params)
        self._state.write_settings(self._packed_settings())
        self._state.write_steps(np.zeros(len(params), np.uint32))
        for index, param in enumerate(params):
            self._state.write_arrays(index, self._fresh_state(param.shape, self._options))

    @abstractmethod
    def _checked_options(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """The options that this optimizer knows, after their checks."""

    @abstractmethod
    def _packed_settings(self) -> list[float]:
        """The options as the kernel reads them."""

    def _fresh_state(self, shape: tuple[int, ...], options: Mapping[str, Any]) -> list[Array]:
        return [np.zeros(shape, np.float32)] * len(self.STATE)

    def _checked(self, options: Mapping[str, Any]) -> dict[str, Any]:
        if options.get("maximize") or options.get("amsgrad"):
            raise ArgumentError("a parameter group must be without maximize or amsgrad, got one with it")
        return self._checked_options(options)

    def _set_options(self, changes: Mapping[str, Any]) -> None:
        options = {**self._options, **changes}
        self._options = options | self._checked(options)
        self._state.write_settings(self._packed_settings())

    def __getitem__(self, name: str) -> Any:
        return list(self.params) if name == "params" else self._options[name]

    def __setitem__(self, name: str, value: Any) -> None:
        if name == "params":
            raise ArgumentError("a group's params cannot be replaced. Use `add_param_group`.")
        self._set_options({name: value})

    def __delitem__(self, name: str) -> None:
        if name == "params" or name in self._checked(self._options):
            raise ArgumentError(f"a group's {name} cannot be deleted")
        del self._options[name]

    def __iter__(self) -> Iterator[str]:
        return iter([*self._options, "params"])

    def __len__(self) -> int:
        return len(self._options) + 1

    def __repr__(self) -> str:
        return repr(dict(self))

    def checked_grads(
        self, recorder: CommandRecorder, grads: list[Any], first: int, updated: Container[Memory]
    ) -> list[Tensor | None]:
        """The gradients as contiguous tensors, outside the memory that the step updates.

        `first` is the index of the group's first parameter in its optimizer.
        """
        device = recorder.device
        checked = grads.copy()
        for index, (param, lease, grad) in enumerate(zip(self.params, self._leases, grads, strict=True)):
            if grad is None:
                continue
            if lease.state != "submitted":
                lease.require_submitted(f"params[{first + index}]")
            if not (is_plain(grad, device) and grad.shape == param.shape):
                grad = as_floats("grad", grad, device, param.shape)
                checked[index] = grad
            if grad.memory in updated:
                checked[index] = recorder.empty(grad.shape, grad.dtype)
                recorder.move(grad, checked[index])
        return checked

    def step(self, recorder: CommandRecorder, grads: Sequence[Tensor | None]) -> None:
        record_update(recorder, self.RULE, self.params, grads, self._state.tensors)

    def stored_state(self, first: int) -> dict[int, dict[str, Any]]:
        """The state, by each parameter's index in the optimizer. As in PyTorch, one that took no step has none."""
        stored: dict[int, dict[str, Any]] = {}
        for index, steps in enumerate(self._state.read_steps()):
            if steps:
                count = {"step": np.float32(steps)} if self.HAS_STEP else {}
                arrays = dict(zip(self.STATE, self._state.read_arrays(index), strict=True))
                stored[first + index] = count | arrays
        return stored

    def parsed(self, stored: Mapping[str, Any], state: Mapping[Any, Any]) -> Loaded:
        """Check a state dict's group, and change nothing."""
        options = self._checked(stored)
        self._state.require_values()
        steps = []
        arrays = []
        for key, param in zip(stored["params"], self.params, strict=True):
            entry = state.get(key)
            if not entry or all(each is None for each in entry.values()):
                steps.append(0)
                arrays.append(self._fresh_state(param.shape, options))
                continue
            steps.append(int(entry["step"]) if self.HAS_STEP else 1)
            arrays.append([convert(f"state {key}'s {name}", entry[name], "f32") for name in self.STATE])
            for name, values in zip(self.STATE, arrays[-1], strict=True):
                checks.same_shape(f"state {key}'s {name}", values.shape, param.shape)
        return Loaded(options, convert("step", steps, "u32"), arrays)

    def load(self, loaded: Loaded) -> None:
        self._state.write_steps(loaded.steps)
        self._set_options(loaded.options)
        for index, arrays in enumerate(loaded.state):
            self._state.write_arrays(index, arrays)
