"""The first step of an optimizer."""

from collections.abc import Callable
from typing import Any

from gpuffn.checks import Array
from gpuffn.runtime.device import Device
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import tensor
from gpuffn.verify.case import Case, checked, normal
from gpuffn.verify.use import Use, by_fields

_RATE = 0.1


@by_fields
class OptimizerUse(Use):
    kind: type[Any]
    """The optimizer's class."""
    descent: Callable[[Array, Array], Array]
    """From the values and their gradient to what a first step with the default options subtracts, over `lr`."""

    def describe(self, device: Device) -> str:
        return self.kind.__name__

    def check(self, device: Device) -> Case:
        values, grad = normal(2, 1031)
        weight = tensor(values, device=device)
        optimizer = self.kind([weight], lr=_RATE)
        with CommandRecorder(device) as recorder:
            optimizer.step([tensor(grad, device=device)])
            return checked(recorder, [(weight, values - _RATE * self.descent(values, grad))])
