"""Softmax and the norms."""

from typing import Any

from gpuffn import checks
from gpuffn.kernels import rmsnorm
from gpuffn.kernels.normalize import record_normalize
from gpuffn.kernels.operands import MAX_CLASSES, Operand, as_rows, optional_floats
from gpuffn.kernels.reduce import record_dot, record_exponentials, record_reduce
from gpuffn.ops.common import checked_axis, float_operand, recorder, tensor_op
from gpuffn.ops.elementwise import compute
from gpuffn.ops.widening import f32_or_f16
from gpuffn.runtime.tape import track
from gpuffn.runtime.tensor import Tensor


def _softmax_in_two_steps(kind: str, x: Tensor, axis: int) -> Tensor:
    """For an axis that is not the last, or that is more than one workgroup can take."""
    largest, total = record_exponentials(recorder(), x, [axis])
    expression = "exponential(a - b) / c" if kind == "softmax" else "(a - b) - logarithm(c)"
    return compute(kind, f"select(nan(), {expression}, c > 0.0 && is_finite(c))", [x, largest, total], x.dtype)


def _softmax(kind: str, x: Tensor, axis: int) -> Tensor:
    axis = checked_axis(axis, x.ndim)
    if not x.size:
        return x.astype(x.dtype)
    values = recorder().contiguous(x)
    if axis < x.ndim - 1 or x.shape[-1] > min(MAX_CLASSES, x.device.span_bytes // 4):
        output = _softmax_in_two_steps(kind, values, axis)
    else:
        output = record_normalize(recorder(), kind, values, recorder().empty(x.shape, x.dtype))

    def rule(grads: list[Any], _: list[bool]) -> list[Tensor]:
        grad = recorder().contiguous(grads[0])
        if kind == "softmax":
            total = record_dot(recorder(), grad, output, [axis])[0]
        else:
            total = record_reduce(recorder(), "sum", grad, [axis])
        expression = "b * (a - c)" if kind == "softmax" else "a - exponential(b) * c"
        return [compute(f"{kind}_backward", expression, [grad, output, total])]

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
    rows, count, columns = as_rows("x", input, device)
    factors = optional_floats("weight", scale, device, (columns,)), optional_floats("bias", shift, device, (columns,))
    means = recorder().empty(count)
    output = record_normalize(recorder(), "layer_norm", rows, recorder().empty(input.shape), *factors, eps, means)

    def rule(grads: list[Any], _: list[bool]) -> tuple[Tensor, Tensor, Tensor]:
        grad, values = (recorder().contiguous(each) for each in (grads[0], input))
        weights = None if scale is None else recorder().contiguous(scale)
        return rmsnorm.record_layer_norm_backward(recorder(), grad, values, weights, means, eps)

    track([input, scale, shift], [output], rule, [input, scale])
    return output
