"""Losses."""

from typing import Any

from gpuffn.kernels import losses
from gpuffn.kernels.operands import Operand
from gpuffn.ops.common import operand, recorder, tensor_op
from gpuffn.ops.widening import f32_or_f16
from gpuffn.runtime.tape import track
from gpuffn.runtime.tensor import Tensor, tensors_device
from gpuffn.verify.families import CROSS_ENTROPY, SQUARED_ERROR
from gpuffn.verify.proof import proving

_record_cross_entropy = proving(losses.record_cross_entropy, CROSS_ENTROPY)
_record_cross_entropy_backward = proving(losses.record_cross_entropy_backward, CROSS_ENTROPY)
_record_mse_loss = proving(losses.record_mse_loss, SQUARED_ERROR)


def _cross_entropy(logits: Tensor, target: Operand, ignore_index: int) -> losses.CrossEntropy:
    result = _record_cross_entropy(recorder(), logits, target, ignore_index)
    loss, counted, rows = result

    def rule(grads: list[Any], _: list[bool]) -> list[Tensor | None]:
        return [_record_cross_entropy_backward(recorder(), rows, counted, grads[0]), None]

    track([logits, target], [loss], rule, [*rows, counted])
    return result


def cross_entropy_and_gradient(logits: Tensor, target: Operand, ignore_index: int) -> losses.Loss:
    """The mean loss and its gradient for the logits, within an open recorder."""
    loss, counted, rows = _cross_entropy(logits, target, ignore_index)
    return losses.Loss(loss, _record_cross_entropy_backward(recorder(), rows, counted))


def squared_error_and_gradient(input: Tensor, target: Tensor) -> losses.Loss:
    """The mean of (input − target)², within an open recorder."""
    result = _record_mse_loss(recorder(), input, target)
    grad = result.grad

    def rule(grads: list[Any], wanted: list[bool]) -> list[Tensor | None]:
        scaled = grad * grads[0]
        return [scaled, -scaled if wanted[1] else None]

    track([input, target], [result.loss], rule, [grad])
    return result


@tensor_op
def cross_entropy(logits: Operand, target: Operand, ignore_index: int = -100) -> Tensor:
    """The mean of −log softmax(logits)[target], as one value. Classes lie on the last axis.

    Rows whose target is `ignore_index` do not count. A class out of range is an error in an array, and NaN in a tensor.
    """
    logits = f32_or_f16("logits", logits)
    if tensors_device(target):
        target = operand("target", target)
    return _cross_entropy(logits, target, ignore_index).loss
