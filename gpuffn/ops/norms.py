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
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tape import track
from gpuffn.runtime.tensor import Tensor
from gpuffn.runtime.tracing import traced
from gpuffn.verify.norms import LayerNormUse, NormGradientUse, NormUse
from gpuffn.verify.proof import proven, proving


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


@traced
def _record_rms_norm(
    active: CommandRecorder, x: Tensor, weight: Tensor, eps: float, residual: Tensor | None, scale: float
) -> Tensor:
    rows, _, columns = as_rows("input", x, active.device)
    scale = checks.real("scale", scale)
    with proven(active.device, NormUse(columns, residual is not None)):
        return rmsnorm.record_rmsnorm(active, rows, weight, eps, residual=residual, output_scale=scale)


_record_rms_norm_backward = proving(rmsnorm.record_rmsnorm_backward, lambda grad, *_: NormGradientUse(grad.shape[-1]))


@tensor_op
def rms_norm(
    x: Operand, weight: Operand, eps: float = 1e-6, *, residual: Operand | None = None, scale: float = 1.0
) -> Tensor:
    """(x / √(mean(x²) + eps) · weight + residual) · scale, over the last axis, in f32 and in one dispatch."""
    input = f32_or_f16("x", x)
    factors = f32_or_f16("weight", weight)
    addend = None if residual is None else f32_or_f16("residual", residual)
    output = _record_rms_norm(recorder(), input, factors, eps, addend, scale)

    def rule(grads: list[Any], wanted: list[bool]) -> list[Tensor | None]:
        grad = grads[0] if scale == 1 else grads[0] * scale
        if not (wanted[0] or wanted[1]):
            return [None, None, grad]
        return [*_record_rms_norm_backward(recorder(), grad, input, factors, eps), grad]

    track([input, factors, addend], [output], rule, [input, factors])
    return output


@traced
def _record_layer_norm(
    active: CommandRecorder, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    """The output, and the mean of each row."""
    device = active.device
    rows, count, columns = as_rows("x", x, device)
    weight = optional_floats("weight", weight, device, (columns,))
    bias = optional_floats("bias", bias, device, (columns,))
    means = active.empty(count)
    with proven(device, LayerNormUse(columns, weight=weight is not None, bias=bias is not None)):
        return record_normalize(active, "layer_norm", rows, active.empty(x.shape), weight, bias, eps, means), means


_record_layer_norm_backward = proving(
    rmsnorm.record_layer_norm_backward, lambda grad, *_: NormGradientUse(grad.shape[-1], centered=True)
)


@tensor_op
def layer_norm(x: Operand, weight: Operand | None, bias: Operand | None = None, eps: float = 1e-5) -> Tensor:
    """(x − mean) / √(variance + eps) · weight + bias, over the last axis, in f32."""
    input = f32_or_f16("x", x)
    eps = checks.real("eps", eps, 0.0)
    factors = None if weight is None else f32_or_f16("weight", weight)
    shift = None if bias is None else f32_or_f16("bias", bias)
    output, means = _record_layer_norm(recorder(), input, factors, shift, eps)

    def rule(grads: list[Any], _: list[bool]) -> tuple[Tensor, Tensor, Tensor]:
        active = recorder()
        grad = active.contiguous(grads[0])
        weights = None if factors is None else active.contiguous(factors)
        return _record_layer_norm_backward(active, grad, active.contiguous(input), weights, means, eps)

    track([input, factors, shift], [output], rule, [input, factors])
    return output
