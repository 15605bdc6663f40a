"""Stochastic gradient descent, with momentum."""

from collections.abc import Mapping
from typing import Any

from gpuffn import checks
from gpuffn.errors import ArgumentError
from gpuffn.kernels.sgd import record_sgd
from gpuffn.optim.group import Group
from gpuffn.optim.optimizer import Optimizer, Params
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import Tensor


class _SGDGroup(Group):
    STATE = ("momentum_buffer",)
    HAS_STEP = False

    def _checked_options(self, options: Mapping[str, Any]) -> dict[str, Any]:
        rates = {name: checks.real(name, options[name], 0.0) for name in ("lr", "momentum", "weight_decay")}
        dampening = checks.real("dampening", options["dampening"])
        if options["nesterov"] and (dampening or not rates["momentum"]):
            raise ArgumentError(f"nesterov needs momentum and no dampening, got {rates['momentum']} and {dampening}")
        return {**rates, "dampening": dampening, "nesterov": bool(options["nesterov"])}

    def _packed_settings(self) -> list[float]:
        return [self["lr"], self["weight_decay"], self["momentum"], 1 - self["dampening"], self["nesterov"], 0, 0, 0]

    def _step_increments(self) -> list[bool]:
        # The momentum buffer starts at the first step that has momentum.
        return [bool(self["momentum"])] * len(self.params)

    def _update(self, recorder: CommandRecorder, index: int, grad: Tensor) -> None:
        (velocity,) = self._state[index]
        record_sgd(recorder, self.params[index], grad, velocity, self._settings, self._steps.span(index, 1))


class SGD(Optimizer):
    """`torch.optim.SGD`, with its state dict. Options may be set between steps, and between replays of one."""

    _GROUP = _SGDGroup

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
    ) -> None:
        super().__init__(
            params,
            {
                "lr": lr,
                "momentum": momentum,
                "dampening": dampening,
                "weight_decay": weight_decay,
                "nesterov": nesterov,
            },
        )
