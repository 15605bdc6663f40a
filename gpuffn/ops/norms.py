"""RMSNorm and LayerNorm."""

from typing import Any

from gpuffn import checks
from gpuffn.kernels import rmsnorm
from gpuffn.kernels.normalize import record_normalize
from gpuffn.kernels.operands import Operand, as_rows, optional_floats, row_length
from gpuffn.ops.common import recorder, tensor_op
from gpuffn.ops.widening import f32_or_f16, widened
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tape import track
from gpuffn.runtime.tensor import Tensor
from gpuffn.runtime.tracing import traced
from gpuffn.verify.norms import LayerNormUse, NormGradientUse, NormUse
from gpuffn.verify.proof import proven, proving

_record_rms_norm = proving(
    rmsnorm.record_rmsnorm, lambda x, *_, residual, **options: NormUse(row_length("input", x), residual is not None)
)
_record_rms_stats = proving(rmsnorm.record_rmsnorm_stats, lambda x, *_: NormUse(x.shape[-1], residual=False))
rms_norm_gradients = proving(
    rmsnorm.record_rmsnorm_backward, lambda grad, *_, **options: NormGradientUse(grad.shape[-1])
)


def rms_normed(
    x: Tensor,
    weight: Tensor,
    eps: float,
    *,
    pre_residual: Tensor | None = None,
    residual: Tensor | None = None,
    scale: float = 1.0,
    has_offset: bool = False,
) -> Tensor:
    """`rms_norm` of x + pre_residual, within an open recorder. With `has_offset`, 1 is added to the weight."""
    output = _record_rms_norm(
        recorder(),
        x,
        weight,
        eps,
        pre_residual=pre_residual,
        residual=residual,
        output_scale=scale,
        rmsnorm_weight_offset=has_offset,
    )

    def rule(grads: list[Any], wanted: list[bool]) -> list[Tensor | None]:
        grad = grads[0] if scale == 1 else grads[0] * scale
        if not any(wanted[:3]):
            return [None, None, None, grad]
        total = x if pre_residual is None else widened(x) + pre_residual
        grad_total, grad_weight = rms_norm_gradients(
            recorder(), grad, total, weight, eps, rmsnorm_weight_offset=has_offset
        )
        return [grad_total, grad_total, grad_weight, grad]

    track([x, pre_residual, weight, residual], [output], rule, [x, pre_residual, weight])
    return output


@tensor_op
def rms_norm(
    x: Operand, weight: Operand, eps: float = 1e-6, *, residual: Operand | None = None, scale: float = 1.0
) -> Tensor:
    """(x / √(mean(x²) + eps) · weight + residual) · scale, over the last axis, in f32 and in one dispatch."""
    input = f32_or_f16("x", x)
    factors = f32_or_f16("weight", weight)
    addend = None if residual is None else f32_or_f16("residual", residual)
    return rms_normed(input, factors, eps, residual=addend, scale=checks.real("scale", scale))


def rms_stats(x: Tensor, residual: Tensor | None, eps: float) -> rmsnorm.RMSNormStats:
    """x + residual, and the factor that would norm each of its rows, within an open recorder."""
    total, inv_rms = _record_rms_stats(recorder(), x, residual, eps)
    if residual is None:
        total = x
    else:
        track([x, residual], [total], lambda grads, _: [grads[0], grads[0]])

    def rule(grads: list[Any], _: list[bool]) -> list[Tensor]:
        slopes = grads[0] * inv_rms * inv_rms * inv_rms / -x.shape[-1]
        return [total * slopes[..., None]]

    track([total], [inv_rms], rule, [total, inv_rms])
    return rmsnorm.RMSNormStats(total, inv_rms)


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
