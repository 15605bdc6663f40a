"""Rprop."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from gpuffn import checks
from gpuffn.checks import Array
from gpuffn.kernels.rprop import checked_hyperparameters
from gpuffn.optim.group import Group, checked_pair
from gpuffn.optim.optimizer import Optimizer, Params
from gpuffn.verify.optimizers import OptimizerUse
from gpuffn.verify.proof import prove


class _RpropGroup(Group):
    RULE = "rprop"
    STATE = ("prev", "step_size")

    def _checked_options(self, options: Mapping[str, Any]) -> dict[str, Any]:
        etas = checked_pair("etas", options["etas"])
        step_sizes = checked_pair("step_sizes", options["step_sizes"])
        eta_minus, eta_plus = etas
        checked_hyperparameters(eta_plus, eta_minus, *step_sizes)
        return {"lr": checks.real("lr", options["lr"], 0.0), "etas": etas, "step_sizes": step_sizes}

    def _packed_settings(self) -> list[float]:
        eta_minus, eta_plus = self["etas"]
        return [eta_plus, eta_minus, *self["step_sizes"]]

    def _fresh_state(self, shape: tuple[int, ...], options: Mapping[str, Any]) -> list[Array]:
        return [np.zeros(shape, np.float32), np.full(shape, options["lr"], np.float32)]


class Rprop(Optimizer):
    """`torch.optim.Rprop`, with its state dict. `lr` is each value's first step size."""

    _GROUP = _RpropGroup

    def __init__(
        self,
        params: Params,
        lr: float = 0.01,
        etas: tuple[float, float] = (0.5, 1.2),
        step_sizes: tuple[float, float] = (1e-6, 50.0),
    ) -> None:
        super().__init__(params, {"lr": lr, "etas": etas, "step_sizes": step_sizes})
        prove(self.device, [_USE])

    @property  # type: ignore[misc]
    def lr(self) -> float:
        """The first step size. It cannot be set, since the step sizes adapt by themselves."""
        return super().lr


_USE = OptimizerUse(Rprop, lambda values, grad: grad / abs(grad))
