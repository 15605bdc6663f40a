"""Gradient clipping."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from gpuffn import checks
from gpuffn.errors import ArgumentError
from gpuffn.kernels.operands import Operand
from gpuffn.kernels.optim.clipping import record_clip, record_norm, record_scale
from gpuffn.ops.common import float_operand
from gpuffn.ops.overflow import passing_flags_on
from gpuffn.optim.group import is_plain
from gpuffn.optim.optimizer import gradient_list
from gpuffn.runtime.closure import note_write
from gpuffn.runtime.op import device_of, recording
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tape import track_without_rule, write_in_place
from gpuffn.runtime.tensor import Tensor, require_tensor


class Clipped(NamedTuple):
    grads: list[Tensor | None]
    norm: Tensor
    """The norm before the clipping."""


def grad_norm(grads: Sequence[Tensor]) -> Tensor:
    """The norm of contiguous tensors taken together, for a caller that does not clip them."""
    return recording(None, device_of(grads), "grad_norm", lambda active: record_norm(active, grads))


def _clip_copies(active: CommandRecorder, grads: Sequence[Any], max_norm: float) -> list[Tensor]:
    """The norm, and then the clipped gradients."""
    device = active.device
    tensors = [grad if is_plain(grad, device) else active.contiguous(float_operand("grads", grad)) for grad in grads]
    return passing_flags_on(lambda: record_clip(active, tensors, max_norm), grads, overwrites=False)


def _clip_in_place(active: CommandRecorder, grads: Sequence[Operand], max_norm: float) -> list[Tensor]:
    """The norm, and then the same gradients."""
    tensors = [require_tensor("grads", grad, active.device, "f32") for grad in grads]
    if len({each.memory for each in tensors}) < len(tensors):
        raise ArgumentError("grads must share no memory to be clipped in place, got two that do")
    norm = passing_flags_on(lambda: grad_norm(tensors), tensors, overwrites=False)
    for grad in tensors:
        active.restore_on_replay(grad.memory)
        note_write(grad, None)
        write_in_place(grad, functools.partial(record_scale, active, grad, grad, norm, max_norm))
    return [norm, *tensors]


def clip_grad_norm(
    grads: Iterable[Operand | None],
    max_norm: float,
    *,
    in_place: bool = False,
    recorder: CommandRecorder | None = None,
) -> Clipped:
    """The gradients, scaled down so that their norm, taken together, is at most `max_norm`; and that norm as it was.

    With `in_place`, the given tensors are scaled, which needs no memory. They must be contiguous and in f32.
    """
    given = gradient_list(grads)
    limit = checks.positive("max_norm", max_norm)
    present = [grad for grad in given if grad is not None]
    if not present:
        raise ArgumentError("grads must have a gradient, got none")
    clip = _clip_in_place if in_place else _clip_copies

    def work(active: CommandRecorder) -> Clipped:
        results = clip(active, present, limit)
        track_without_rule("clip_grad_norm", present, results)
        norm, *clipped = results
        remaining = iter(clipped)
        return Clipped([None if grad is None else next(remaining) for grad in given], norm)

    return recording(recorder, device_of(present), "clip_grad_norm", work)
