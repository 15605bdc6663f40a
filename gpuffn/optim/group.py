"""A parameter group. All that its step reads is in tensors, so a captured step follows every change."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from gpuffn import checks
from gpuffn.checks import Array
from gpuffn.errors import ArgumentError, ArgumentTypeError
from gpuffn.kernels.operands import Operand, as_floats
from gpuffn.runtime.device import Device
from gpuffn.runtime.elementwise import record_elementwise
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import Tensor, convert, tensor, zeros


def checked_pair(name: str, pair: object) -> tuple[float, float]:
    if not isinstance(pair, Sequence) or len(pair) != 2:
        raise ArgumentTypeError(f"{name} must be a pair of numbers, got {pair!r}")
    return checks.real(name, pair[0]), checks.real(name, pair[1])


class Loaded(NamedTuple):
    """A group's part of a state dict, after its checks."""

    options: dict[str, Any]
    steps: Array
    state: list[list[Array]]


class Group(MutableMapping[str, Any], ABC):
    """Some parameters with their options, as a dict. Setting an option takes effect at the next step or replay."""

    STATE: ClassVar[tuple[str, ...]]
    """PyTorch's names for the tensors that are kept for each parameter."""
    HAS_STEP: ClassVar[bool] = True
    """Whether PyTorch's state also has the count of steps."""

    def __init__(self, params: list[Tensor], options: Mapping[str, Any], device: Device) -> None:
        self.params = params
        self._options = {**options, **self._checked(options)}
        self._leases = [param.memory.leased() for param in params]
        self._settings = tensor(self._packed_settings(), "f32", device=device)
        self._steps = zeros(len(params), "u32", device=device)
        self._increments = tensor(self._step_increments(), "u32", device=device)
        self._state = [
            [tensor(values, device=device) for values in self._fresh_state(param.shape, self._options)]
            for param in params
        ]

    @abstractmethod
    def _checked_options(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """Those that this optimizer knows."""

    @abstractmethod
    def _packed_settings(self) -> list[float]:
        """The options as the kernel reads them."""

    @abstractmethod
    def _update(self, recorder: CommandRecorder, index: int, grad: Tensor) -> None: ...

    def _fresh_state(self, shape: tuple[int, ...], options: Mapping[str, Any]) -> list[Array]:
        return [np.zeros(shape, np.float32)] * len(self.STATE)

    def _step_increments(self) -> list[bool]:
        """Whether a step counts, for each parameter."""
        return [True] * len(self.params)

    def _checked(self, options: Mapping[str, Any]) -> dict[str, Any]:
        if options.get("maximize") or options.get("amsgrad"):
            raise ArgumentError("a parameter group must be without maximize or amsgrad, got one with it")
        return self._checked_options(options)

    def _set_options(self, changes: Mapping[str, Any]) -> None:
        options = {**self._options, **changes}
        self._options = options | self._checked(options)
        self._settings.write(self._packed_settings())
        self._increments.write(self._step_increments())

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

    def step(self, recorder: CommandRecorder, grads: Sequence[Operand | None], first: int) -> None:
        """`first` is the index of the group's first parameter in its optimizer."""
        taken = tensor([grad is not None for grad in grads], "u32", device=recorder.device)
        counted = recorder.empty(len(grads), "u32")
        record_elementwise(recorder, "count_steps", "a + b * c", [self._steps, taken, self._increments], counted)
        recorder.copy(counted, self._steps)
        for index, (param, grad) in enumerate(zip(self.params, grads, strict=True)):
            if grad is not None:
                self._leases[index].require_submitted(f"params[{first + index}]")
                self._update(recorder, index, as_floats("grad", grad, recorder.device, param.shape))

    def stored_state(self, first: int) -> dict[int, dict[str, Any]]:
        """By each parameter's index in the optimizer. As in PyTorch, one that has taken no step has none."""
        stored: dict[int, dict[str, Any]] = {}
        for index, steps in enumerate(self._steps.numpy()):
            if steps:
                count = {"step": np.float32(steps)} if self.HAS_STEP else {}
                arrays = {name: each.numpy() for name, each in zip(self.STATE, self._state[index], strict=True)}
                stored[first + index] = count | arrays
        return stored

    def parsed(self, stored: Mapping[str, Any], state: Mapping[Any, Any]) -> Loaded:
        """Check a state dict's group, and change nothing."""
        options = self._checked(stored)
        self._steps.require_values()  # it refuses while a step is being recorded
        steps, arrays = [], []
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
        self._steps.write(loaded.steps)
        self._set_options(loaded.options)
        for tensors, arrays in zip(self._state, loaded.state, strict=True):
            for each, values in zip(tensors, arrays, strict=True):
                each.write(values)
