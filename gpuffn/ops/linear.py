"""Products with weights, which may be packed, and all that can be fused into them.

A fused dispatch keeps neither the normed input nor the bare product. Where a gradient needs them, the op falls apart into
plain ops by itself.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from gpuffn import checks
from gpuffn.kernels import ffn
from gpuffn.kernels.matmul import Norm
from gpuffn.kernels.operands import Operand, WeightOperand, output_tensor
from gpuffn.ops import elementwise
from gpuffn.ops.checkpoint import is_checkpointed
from gpuffn.ops.common import recorder, tensor_op
from gpuffn.ops.gradients import gradients_of
from gpuffn.ops.norms import rms_norm
from gpuffn.ops.products import (
    RMSNormLike,
    as_activations,
    as_norm,
    as_weight,
    checked_precision,
    ffn_gradients,
    launch_fused_ffn,
    launch_linear,
    linear_gradients,
)
from gpuffn.ops.widening import in_dtype, widened
from gpuffn.runtime.tape import is_taping, is_tracked, track
from gpuffn.runtime.tensor import Tensor
from gpuffn.runtime.weight import WeightBuffer

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": elementwise.silu,
    "sigmoid": elementwise.sigmoid,
    "gelu": lambda x: elementwise.gelu(x, "tanh"),
    "gelu_erf": elementwise.gelu,
}


def _normed(input: Tensor, norm: Norm | None) -> Tensor:
    """A product's norm, if it has one, in plain ops."""
    if norm is None:
        return input
    checks.same_shape("norm's weight", norm.weight.shape, input.shape[-1:])
    weight = widened(norm.weight) + 1 if norm.offset else norm.weight
    if norm.inv_rms is None:
        return rms_norm(input, weight, norm.eps)
    return input * norm.inv_rms.reshape(*input.shape[:-1], 1) * weight


def _ended(
    y: Tensor,
    *,
    activation: str | None,
    multiplier: Tensor | None,
    scale: float,
    softcap: float | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """What follows a product, in plain ops."""
    if activation is not None:
        y = ACTIVATIONS[checks.choice("activation", activation, ACTIVATIONS)](y)
    if multiplier is not None:
        checks.same_shape("multiplier", multiplier.shape, y.shape)
        y = y * multiplier
    if checks.real("scale", scale) != 1:
        y = y * scale
    if softcap is not None:
        y = checks.positive("softcap", softcap) * elementwise.tanh(y / softcap)
    if residual is not None:
        checks.same_shape("residual", residual.shape, y.shape)
        y = y + residual
    return y


def _stored(result: Tensor, output_buffer: Tensor | None) -> Tensor:
    """The result of an op that fell apart, in `output_buffer` if there is one."""
    if output_buffer is None:
        return result
    output = output_tensor(recorder(), output_buffer, result.shape, result.dtype)
    recorder().move(result, output)
    track([result], [output], lambda grads, _: grads)
    return output


@tensor_op
def linear(
    x: Operand,
    weight: WeightOperand | tuple[WeightBuffer, ...],
    bias: Operand | None = None,
    *,
    norm: RMSNormLike | None = None,
    activation: str | None = None,
    multiplier: Operand | None = None,
    scale: float = 1.0,
    softcap: float | None = None,
    residual: Operand | None = None,
    precision: str = "exact",
    output_buffer: Tensor | None = None,
    label: str = "linear",
    pipeline_constants: Mapping[str, int] | None = None,
    variant: str | None = None,
) -> Tensor:
    """x · weightᵀ + bias, in f32. The weight is [out, in]; a tuple of packed ones gives their results side by side.
    The bias is [out], or has the result's shape.

    The options are fused into the same dispatch, in this order: `norm`, an `nn.RMSNorm`, is applied to x. The result
    goes through `activation` ("silu", "gelu" in the tanh form, "gelu_erf" or "sigmoid"), is multiplied by `multiplier`
    and by `scale`, is bounded by softcap · tanh(y / softcap), and has `residual` added. `label` names it in a profile.
    `variant` and `pipeline_constants` are those of `run_fused_ffn`.
    """
    active = recorder()
    device = active.device
    are_several = isinstance(weight, tuple) and set(map(type, weight)) == {WeightBuffer}
    given: Any = weight if are_several else [weight]
    input = as_activations("x", x, device)
    weights = [as_weight("weight", each, device) for each in given]
    shift = None if bias is None else as_activations("bias", bias, device)
    factor = None if multiplier is None else as_activations("multiplier", multiplier, device)
    addend = None if residual is None else as_activations("residual", residual, device)
    folded = None if norm is None else as_norm(norm)
    norm_weight = None if folded is None else folded.weight
    is_taped = is_taping()

    has_nonlinear_ending = activation is not None or factor is not None or softcap is not None
    is_fused = folded is not None or has_nonlinear_ending
    if is_taped and is_fused and is_tracked([input, weights[0], shift, addend, factor, norm_weight]):
        product = functools.partial(
            linear,
            _normed(input, folded),
            weight if are_several else weights[0],
            shift,
            precision=precision,
            label=label,
            pipeline_constants=pipeline_constants,
            variant=variant,
        )
        if not has_nonlinear_ending:
            return product(scale=scale, residual=addend, output_buffer=output_buffer)
        y = _ended(product(), activation=activation, multiplier=factor, scale=scale, softcap=softcap, residual=addend)
        return _stored(y, output_buffer)

    output = launch_linear(
        active,
        input,
        weights,
        norm=folded,
        bias=shift,
        activation=activation,
        multiplier=factor,
        scale=scale,
        softcap=softcap,
        residual=addend,
        precision=checked_precision(device, precision),
        output_buffer=output_buffer,
        label=label,
        pipeline_constants=pipeline_constants,
        variant=variant,
    )
    if not is_taped:
        return output

    def rule(grads: list[Any], wanted: list[bool]) -> list[Tensor | None]:
        (grad,) = grads
        per_row = shift is not None and shift.ndim > 1
        own = linear_gradients(
            grad, input, weights, wanted, has_bias_for_each_row=per_row, scale=scale, precision=precision
        )
        return [*own, grad]

    # If it is still fused then no tape wants it, but a checkpoint must learn of all its operands.
    track([input, weights[0], shift, addend], [output], rule, [input, weights[0], factor, norm_weight])
    return output


@tensor_op
def fused_ffn(
    x: Operand,
    w_gate: WeightOperand,
    w_up: WeightOperand,
    *,
    activation: str = "silu",
    norm: RMSNormLike | None = None,
    bias: Operand | None = None,
    alpha: float = 1.0,
    swiglu_limit: float | None = None,
    precision: str = "exact",
    hidden_size: int | None = None,
    intermediate_size: int | None = None,
    batch_size: int | None = None,
    output_buffer: Tensor | None = None,
    pipeline_constants: Mapping[str, int] | None = None,
    variant: str | None = None,
) -> Tensor:
    """act(x · w_gateᵀ) · (x · w_upᵀ) in one dispatch, with `norm`, an `nn.RMSNorm`, applied to x in that dispatch too.

    `bias` is [..., out, 2]: for each token, what is added to the gate's sum and to the up projection's. The other options
    are those of `run_fused_ffn`.
    """
    active = recorder()
    device = active.device
    input = as_activations("x", x, device)
    gate = as_weight("w_gate", w_gate, device)
    up = as_weight("w_up", w_up, device)
    biases = None if bias is None else as_activations("bias", bias, device)
    folded = None if norm is None else as_norm(norm)
    operands = [input, gate, up, biases]
    if folded is not None:
        operands += [folded.weight, folded.inv_rms]
    is_taped = is_taping()

    def in_plain_ops(precision: str = "exact") -> Tensor:
        normed = _normed(input, folded)
        gates = linear(normed, gate, None if biases is None else biases[..., 0], precision=precision, label="gate")
        ups = linear(normed, up, None if biases is None else biases[..., 1], precision=precision, label="up")
        y = _ended(gates, activation=activation, multiplier=ups, scale=alpha)
        return y if swiglu_limit is None else elementwise.clip(y, -swiglu_limit, swiglu_limit)

    # A checkpoint is taped only in its backward pass, which needs both products. Its first call has checked the options.
    if is_taped and is_checkpointed() and is_tracked(operands):
        return _stored(in_dtype(in_plain_ops(precision), ffn.output_dtype(input, gate, up)), output_buffer)

    output = launch_fused_ffn(
        active,
        input,
        gate,
        up,
        norm=folded,
        bias=biases,
        activation=activation,
        alpha=alpha,
        swiglu_limit=swiglu_limit,
        precision=checked_precision(device, precision),
        sizes=ffn.Sizes(batch_size, hidden_size, intermediate_size),
        output_buffer=output_buffer,
        pipeline_constants=pipeline_constants,
        variant=variant,
    )
    if not is_taped:
        return output

    def rule(grads: list[Any], wanted: list[bool]) -> list[Tensor | None]:
        has_no_options = folded is None and biases is None and alpha == 1 and swiglu_limit is None
        if has_no_options and isinstance(gate, Tensor) and isinstance(up, Tensor) and wanted[1] and wanted[2]:
            return [*ffn_gradients(grads[0], input, gate, up, activation), None]
        return gradients_of(in_plain_ops, operands, grads, wanted)

    track(operands, [output], rule, operands)
    return output
