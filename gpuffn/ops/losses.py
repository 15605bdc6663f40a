"""Losses."""

from gpuffn.kernels import losses
from gpuffn.kernels.operands import Operand
from gpuffn.ops.common import operand, recorder, tensor_op
from gpuffn.ops.widening import f32_or_f16
from gpuffn.runtime.tape import track
from gpuffn.runtime.tensor import Tensor, tensors_device


@tensor_op
def cross_entropy(logits: Operand, target: Operand, ignore_index: int = -100) -> Tensor:
    """The mean of −log softmax(logits)[target], as one value. Classes lie on the last axis.

    Rows whose target is `ignore_index` do not count. A class out of range is an error in an array, and NaN in a tensor.
    """
    logits = f32_or_f16("logits", logits)
    if tensors_device(target):
        target = operand("target", target)
    loss, grad = losses.record_cross_entropy(recorder(), logits, target, ignore_index)
    track([logits, target], [loss], lambda grads, _: [grad * grads[0], None])
    return loss
