"""AdamW."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from gpuffn import checks
from gpuffn.checks import Array
from gpuffn.errors import ArgumentError
from gpuffn.kernels.adamw import record_adamw
from gpuffn.optim.optimizer import Optimizer, checked_pair
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import Tensor


class AdamW(Optimizer):
    """`torch.optim.AdamW`, with its state dict. `lr` may be set between steps, and between replays of one."""

    _STATE = ("exp_avg", "exp_avg_sq")

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})

    @property
    def lr(self) -> float:
        """The learning rate of the next step."""
        return float(self._group["lr"])

    @lr.setter
    def lr(self, value: float) -> None:
        self._set_group(self._group | {"lr": value})

    def _checked_group(self, group: Mapping[str, Any]) -> dict[str, Any]:
        betas = checked_pair("betas", group["betas"])
        if not all(0 <= beta < 1 for beta in betas):
            raise ArgumentError(f"betas must be from 0 to under 1, got {betas}")
        return {name: checks.real(name, group[name], 0.0) for name in ("lr", "eps", "weight_decay")} | {"betas": betas}

    def _packed_settings(self) -> list[float]:
        lr, betas = self._group["lr"], self._group["betas"]
        logarithms = [math.log(max(beta, 1e-30)) for beta in betas]
        return [lr, self._group["eps"], lr * self._group["weight_decay"], 0, *(1 - beta for beta in betas), *logarithms]

    def _fresh_state(self, shape: tuple[int, ...], group: Mapping[str, Any]) -> list[Array]:
        return [np.zeros(shape, np.float32)] * 2

    def _update(self, recorder: CommandRecorder, index: int, grad: Tensor) -> None:
        average, squares = self._state[index]
        record_adamw(recorder, self.params[index], grad, average, squares, self._settings, self._steps.span(index, 1))
