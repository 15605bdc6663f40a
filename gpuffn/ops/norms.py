"""Softmax and the norms."""

from typing import Any

from gpuffn import checks
from gpuffn.kernels import rmsnorm
from gpuffn.kernels.normalize import record_normalize
from gpuffn.kernels.operands import MAX_CLASSES, Operand, as_rows, optional_floats
from gpuffn.ops.common import checked_axis, float_operand, recorder, tensor_op
from gpuffn.ops.elementwise import compute, exp, log
from gpuffn.ops.gradients import track_as
from gpuffn.ops.shapes import swap_axes
from gpuffn.ops.widening import f32_or_f16, widened
from gpuffn.runtime.tape import track, untracked
from gpuffn.runtime.tensor import Tensor


def _softmax(kind: str, x: Tensor, axis: int) -> Tensor:
    if (axis := checked_axis(axis, x.ndim)) < x.ndim - 1:
        return swap_axes(_softmax(kind, swap_axes(x, axis, -1), -1), axis, -1).astype(x.dtype)
    if not x.size:
        return x.astype(x.dtype)
    if x.shape[-1] > min(MAX_CLASSES, x.device.span_bytes // 4):  # more than one workgroup can take
        shifted = x.astype("f32") - untracked(lambda: x.max(-1, keepdims=True))
        logs = shifted - log(exp(shifted).sum(-1, keepdims=True))
        return (exp(logs) if kind == "softmax" else logs).astype(x.dtype)
    output = record_normalize(recorder(), kind, recorder().contiguous(x), recorder().empty(x.shape, x.dtype))

    def rule(grads: list[Any], _: list[bool]) -> list[Tensor]:
        total = (grads[0] * output if kind == "softmax" else grads[0]).sum(-1, keepdims=True)
        expression = "b * (a - c)" if kind == "softmax" else "a - exponential(b) * c"
        return [compute(f"{kind}_backward", expression, [grads[0], output, total])]

    track([x], [output], rule, [output])
    return output


@tensor_op
def softmax(x: Operand, axis: int = -1) -> Tensor:
    """exp(x), scaled to sum to 1 along an axis."""
    return _softmax("softmax", float_operand("x", x), axis)


@tensor_op
def log_softmax(x: Operand, axis: int = -1) -> Tensor:
    """The logarithm of `softmax`, without its underflow."""
    return _softmax("log_softmax", float_operand("x", x), axis)


@tensor_op
def rms_norm(x: Operand, weight: Operand, eps: float = 1e-6) -> Tensor:
    """x / √(mean(x²) + eps) · weight, over the last axis, in f32."""
    x = f32_or_f16("x", x)
    weight = f32_or_f16("weight", weight)
    output = rmsnorm.record_rmsnorm(recorder(), x, weight, eps)
    track(
        [x, weight],
        [output],
        lambda grads, _: rmsnorm.record_rmsnorm_backward(recorder(), grads[0], x, weight, eps),
        [x, weight],
    )
    return output


@tensor_op
def layer_norm(x: Operand, weight: Operand | None, bias: Operand | None = None, eps: float = 1e-5) -> Tensor:
    """(x − mean) / √(variance + eps) · weight + bias, over the last axis, in f32."""
    input, eps, device = f32_or_f16("x", x), checks.real("eps", eps, 0.0), recorder().device
    scale, shift = (
        None if each is None else f32_or_f16(name, each) for name, each in [("weight", weight), ("bias", bias)]
    )
    rows, _, columns = as_rows("x", input, device)
    factors = optional_floats("weight", scale, device, (columns,)), optional_floats("bias", shift, device, (columns,))
    output = record_normalize(recorder(), "layer_norm", rows, recorder().empty(input.shape), *factors, eps)

    def plain() -> Tensor:
        wide = widened(input)
        normed = rms_norm(wide - wide.mean(-1, keepdims=True), [1.0] * columns if scale is None else scale, eps)
        return normed if shift is None else normed + shift

    track_as(plain, [input, scale, shift], [output])
    return output
