"""Stochastic gradient descent, with momentum."""

from collections.abc import Mapping
from typing import Any

from gpuffn import checks
from gpuffn.errors import ArgumentError
from gpuffn.optim.group import Group
from gpuffn.optim.optimizer import Optimizer, Params
from gpuffn.verify.optimizers import OptimizerUse
from gpuffn.verify.proof import prove


class _SGDGroup(Group):
    RULE = "sgd"
    STATE = ("momentum_buffer",)
    HAS_STEP = False

    def _checked_options(self, options: Mapping[str, Any]) -> dict[str, Any]:
        rates = {name: checks.real(name, options[name], 0.0) for name in ("lr", "momentum", "weight_decay")}
        dampening = checks.real("dampening", options["dampening"])
        if options["nesterov"] and (dampening or not rates["momentum"]):
            raise ArgumentError(f"nesterov needs momentum and no dampening, got {rates['momentum']} and {dampening}")
        return {**rates, "dampening": dampening, "nesterov": bool(options["nesterov"])}

    def _packed_settings(self) -> list[float]:
        return [self["lr"], self["weight_decay"], self["momentum"], 1 - self["dampening"], self["nesterov"]]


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
        prove(self.device, [_USE])


_USE = OptimizerUse(SGD, lambda values, grad: grad)
