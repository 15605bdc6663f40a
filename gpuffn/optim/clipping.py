"""Gradient clipping."""

from collections.abc import Iterable
from typing import NamedTuple

from gpuffn import checks
from gpuffn.errors import ArgumentError
from gpuffn.kernels.operands import Operand
from gpuffn.kernels.optim.clipping import record_clip
from gpuffn.ops.common import float_operand
from gpuffn.ops.overflow import passing_flags_on
from gpuffn.optim.group import is_plain
from gpuffn.optim.optimizer import gradient_list
from gpuffn.runtime.op import device_of, recording
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tape import track_without_rule
from gpuffn.runtime.tensor import Tensor


class Clipped(NamedTuple):
    grads: list[Tensor | None]
    norm: Tensor
    """Before the clipping."""


def clip_grad_norm(
    grads: Iterable[Operand | None], max_norm: float, *, recorder: CommandRecorder | None = None
) -> Clipped:
    """The gradients, scaled down so that their norm, taken together, is at most `max_norm`; and that norm as it was."""
    given = gradient_list(grads)
    limit = checks.positive("max_norm", max_norm)
    present = [grad for grad in given if grad is not None]
    if not present:
        raise ArgumentError("grads must have a gradient, got none")

    def work(active: CommandRecorder) -> Clipped:
        device = active.device
        tensors = [
            grad if is_plain(grad, device) else active.contiguous(float_operand("grads", grad)) for grad in present
        ]
        results = passing_flags_on(lambda: record_clip(active, tensors, limit), present, overwrites=False)
        track_without_rule("clip_grad_norm", present, results)
        norm, *clipped = results
        remaining = iter(clipped)
        return Clipped([None if grad is None else next(remaining) for grad in given], norm)

    return recording(recorder, device_of(present), "clip_grad_norm", work)
