"""Gradient clipping."""

from collections.abc import Iterable
from typing import NamedTuple

from gpuffn import checks
from gpuffn.errors import ArgumentError
from gpuffn.kernels.operands import Operand
from gpuffn.ops.common import float_operand
from gpuffn.ops.elementwise import compute, minimum, sqrt
from gpuffn.ops.shapes import stack
from gpuffn.optim.optimizer import gradient_list
from gpuffn.runtime.op import device_of, recording
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import Tensor


class Clipped(NamedTuple):
    grads: list[Tensor | None]
    norm: Tensor
    """Before the clipping."""


def clip_grad_norm(
    grads: Iterable[Operand | None], max_norm: float, *, recorder: CommandRecorder | None = None
) -> Clipped:
    """The gradients, scaled down so that their norm, taken together, is at most `max_norm`; and that norm as it was."""
    given, limit = gradient_list(grads), checks.positive("max_norm", max_norm)
    if all(grad is None for grad in given):
        raise ArgumentError("grads must have a gradient, got none")

    def work(_: CommandRecorder) -> Clipped:
        tensors = [None if grad is None else float_operand("grads", grad) for grad in given]
        norm = sqrt(stack([compute("square", "a * a", [each]).sum() for each in tensors if each is not None]).sum())
        factor = minimum(limit / (norm + 1e-6), 1.0)
        return Clipped([None if each is None else each * factor for each in tensors], norm)

    return recording(recorder, device_of(given), "clip_grad_norm", work)
