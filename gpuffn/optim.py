"""Optimizers."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from gpuffn import checks
from gpuffn.checks import Array
from gpuffn.errors import ArgumentError, ArgumentTypeError
from gpuffn.kernels.operands import Operand
from gpuffn.kernels.rprop import checked_hyperparameters, record_rprop_step
from gpuffn.runtime.op import recording
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import Tensor, convert, require_tensor, tensor, zeros


def _checked_group(lr: object, etas: Any, step_sizes: Any) -> dict[str, Any]:
    for name, pair in {"etas": etas, "step_sizes": step_sizes}.items():
        if not isinstance(pair, Sequence) or len(pair) != 2:
            raise ArgumentTypeError(f"{name} must be a pair of numbers, got {pair!r}")
    checked_hyperparameters(etas[1], etas[0], *step_sizes)
    return {"lr": checks.real("lr", lr, 0.0), "etas": tuple(etas), "step_sizes": tuple(step_sizes)}


class Rprop:
    """`torch.optim.Rprop`, with its state dict."""

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float = 0.01,
        etas: tuple[float, float] = (0.5, 1.2),
        step_sizes: tuple[float, float] = (1e-6, 50.0),
    ) -> None:
        self._group = _checked_group(lr, etas, step_sizes)
        self.params = list(params) if isinstance(params, Iterable) else []
        if not self.params or not isinstance(self.params[0], Tensor):
            raise ArgumentTypeError(f"params must be a list of f32 tensors that is not empty, got {params!r:.80}")
        self.device = self.params[0].device
        for index, param in enumerate(self.params):
            require_tensor(f"params[{index}]", param, self.device, "f32")
        if len({id(param.memory) for param in self.params}) < len(self.params):
            raise ArgumentError("params must be distinct tensors, got one twice")
        self._previous = [zeros(param.shape, device=self.device) for param in self.params]
        self._sizes = [tensor(np.full(param.shape, lr, np.float32), device=self.device) for param in self.params]
        self._steps = [0] * len(self.params)

    def step(self, grads: Iterable[Operand | None], *, recorder: CommandRecorder | None = None) -> None:
        """Update every parameter, in one recording. `grads` are in their order; None leaves one as it is."""
        if isinstance(grads, Mapping | Tensor) or not isinstance(grads, Iterable):
            raise ArgumentTypeError(f"grads must be a list, in the order of the parameters, got {type(grads).__name__}")
        grads = list(grads)
        if len(grads) != len(self.params):
            raise ArgumentError(
                f"grads must have one gradient for each of {len(self.params)} parameters, got {len(grads)}"
            )
        (eta_minus, eta_plus), (step_min, step_max) = self._group["etas"], self._group["step_sizes"]
        options = checked_hyperparameters(eta_plus, eta_minus, step_min, step_max)
        stepped = [grad is not None for grad in grads]

        def count() -> None:
            self._steps = [steps + taken for steps, taken in zip(self._steps, stepped, strict=True)]

        with recording(recorder, self.device, "rprop") as active:
            for param, grad, previous, size in zip(self.params, grads, self._previous, self._sizes, strict=True):
                if grad is not None:
                    record_rprop_step(active, param, grad, previous, size, **options)
            active.enqueue_completion_task(count)  # a graph's replays are steps too, and an aborted recording is none

    def state_dict(self) -> dict[str, Any]:
        """PyTorch's layout, with NumPy arrays."""
        self.device.synchronize()
        state = {
            index: {
                "step": np.float32(steps),
                "prev": self._previous[index].numpy(),
                "step_size": self._sizes[index].numpy(),
            }
            for index, steps in enumerate(self._steps)
            if steps
        }
        return {"state": state, "param_groups": [{**self._group, "params": list(range(len(self.params)))}]}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Takes PyTorch's too. Nothing changes unless all of it fits."""
        try:
            (group,), state = state_dict["param_groups"], state_dict["state"]
            settings = _checked_group(group["lr"], group["etas"], group["step_sizes"])
            if len(group["params"]) != len(self.params) or set(state) - set(group["params"]) or group.get("maximize"):
                raise ArgumentError(
                    f"state_dict must be for {len(self.params)} parameters, without maximize, got {len(group['params'])}"
                )
            entries = [self._entry(index, state.get(key), settings["lr"]) for index, key in enumerate(group["params"])]
        except ArgumentError:
            raise
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise ArgumentError(
                f"state_dict must be Rprop's, with one parameter group, got one with {error!r}"
            ) from error
        self.device.synchronize()
        for each in (*self._previous, *self._sizes):
            each.require_values()
        self._group, self._steps = settings, [steps for steps, _, _ in entries]
        for (_, previous, size), *tensors in zip(entries, self._previous, self._sizes, strict=True):
            tensors[0].write(previous)
            tensors[1].write(size)

    def _entry(self, index: int, entry: Mapping[str, Any] | None, lr: float) -> tuple[int, Array, Array]:
        shape = self.params[index].shape
        if not entry:
            return 0, np.zeros(shape), np.full(shape, lr)
        arrays = {name: convert(f"state {index}'s {name}", entry[name], "f32") for name in ("prev", "step_size")}
        for name, values in arrays.items():
            checks.same_shape(f"state {index}'s {name}", values.shape, shape)
        return int(entry["step"]), arrays["prev"], arrays["step_size"]
