"""AdamW."""

import math
from collections.abc import Mapping
from typing import Any

from gpuffn import checks
from gpuffn.errors import ArgumentError
from gpuffn.optim.group import Group, checked_pair
from gpuffn.optim.optimizer import Optimizer, Params
from gpuffn.verify.optimizers import OptimizerUse
from gpuffn.verify.proof import prove


class _AdamWGroup(Group):
    RULE = "adamw"
    STATE = ("exp_avg", "exp_avg_sq")

    def _checked_options(self, options: Mapping[str, Any]) -> dict[str, Any]:
        betas = checked_pair("betas", options["betas"])
        if not all(0 <= beta < 1 for beta in betas):
            raise ArgumentError(f"betas must be from 0 to under 1, got {betas}")
        rates = {name: checks.real(name, options[name], 0.0) for name in ("lr", "eps", "weight_decay")}
        return {**rates, "betas": betas}

    def _packed_settings(self) -> list[float]:
        rates = [self["lr"], self["eps"], self["lr"] * self["weight_decay"], 0]
        logarithms = [math.log(max(beta, 1e-30)) for beta in self["betas"]]
        return [*rates, *(1 - beta for beta in self["betas"]), *logarithms]


class AdamW(Optimizer):
    """`torch.optim.AdamW`, with its state dict. Options may be set between steps, and between replays of one."""

    _GROUP = _AdamWGroup

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})
        prove(self.device, [_USE])


_USE = OptimizerUse(AdamW, lambda values, grad: grad / (abs(grad) + 1e-8) + 0.01 * values)
