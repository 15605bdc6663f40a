"""Products with weights, which may be packed, and all that can be fused into them."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, cast

from gpuffn import checks
from gpuffn.data_types import FLOAT32
from gpuffn.errors import ArgumentError, ArgumentTypeError
from gpuffn.formats import convert
from gpuffn.formats.format import RUN
from gpuffn.kernels import ffn
from gpuffn.kernels.matmul import Epilogue, Norm, problem_of, record_matmul, require_columns
from gpuffn.kernels.matrix_choice import decide_on_matrix_units
from gpuffn.kernels.operands import (
    Operand,
    WeightOperand,
    as_floats,
    as_rows,
    optional_floats,
    output_tensor,
)
from gpuffn.kernels.problem import PRECISIONS
from gpuffn.kernels.transposed import record_transposed_matmul
from gpuffn.ops import elementwise
from gpuffn.ops.checkpoint import is_checkpointed
from gpuffn.ops.common import operand, recorder, tensor_op
from gpuffn.ops.gradients import is_tracked, track_as
from gpuffn.ops.matmul import strided
from gpuffn.ops.norms import rms_norm
from gpuffn.ops.widening import f32_or_f16, widened
from gpuffn.runtime.device import Device
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tape import is_taping, track, untracked
from gpuffn.runtime.tensor import Tensor, require_device, tensors_device
from gpuffn.runtime.tracing import traced
from gpuffn.runtime.weight import Matrix, Strided, WeightBuffer, as_matrix
from gpuffn.verify.products import MatmulUse, TransposedUse
from gpuffn.verify.proof import proven

Weight = WeightBuffer | Tensor
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": elementwise.silu,
    "sigmoid": elementwise.sigmoid,
    "gelu": lambda x: elementwise.gelu(x, "tanh"),
    "gelu_erf": elementwise.gelu,
}


class RMSNormLike(Protocol):
    """Such as `nn.RMSNorm`."""

    @property
    def weight(self) -> Tensor: ...

    @property
    def eps(self) -> float: ...


def _weight(name: str, value: WeightOperand, device: Device) -> Weight:
    if isinstance(value, WeightBuffer):
        require_device(name, value.device, device)
        return value
    if tensors_device(value):
        found = operand(name, value)
        if found.ndim != 2 or not found.size:
            raise ArgumentError(f"{name} must be a matrix of shape [out, in] that is not empty, got {found.shape}")
        return found
    packed = as_matrix(name, convert.matrix(name, value), device)
    assert isinstance(packed, WeightBuffer)
    return packed


def _matrix(weight: Weight) -> Matrix:
    return weight if isinstance(weight, WeightBuffer) else strided(weight)


def _floats(name: str, value: Operand, device: Device) -> Tensor:
    """A model's operands are all f32 tensors, and finding the open recorder again for each would slow its prefill."""
    if isinstance(value, Tensor) and value.dtype is FLOAT32 and value.memory.device is device:
        return value
    return f32_or_f16(name, value)


def _folded(weight: object, eps: float, columns: int, device: Device) -> Norm:
    return Norm(as_floats("norm's weight", weight, device, (columns,)), eps)


def _norm_operands(norm: RMSNormLike | None) -> tuple[Tensor | None, float | None]:
    """Its weight and its eps."""
    if norm is None:
        return None, None
    if hasattr(norm, "bias") or not (hasattr(norm, "weight") and hasattr(norm, "eps")):
        raise ArgumentTypeError(
            f"norm must be an nn.RMSNorm, got {type(norm).__name__}. Apply any other norm to x before the call."
        )
    return norm.weight, checks.real("eps", norm.eps)


def _use(tokens: int, matrices: Sequence[Matrix], norm: Norm | None, epilogue: Epilogue, precision: str) -> MatmulUse:
    return MatmulUse(
        problem_of(tokens, matrices, epilogue.gated, precision),
        norm=norm is not None,
        bias=epilogue.bias is not None,
        activation=epilogue.activation,
        multiplier=epilogue.multiplier is not None,
        soft_limit=epilogue.soft_limit,
        residual=epilogue.residual is not None,
        plain=isinstance(matrices[0], Strided),
    )


def _stored(result: Tensor, output_buffer: Tensor | None) -> Tensor:
    """The result of an op that fell apart, in `output_buffer` if there is one."""
    if output_buffer is None:
        return result
    output = output_tensor(recorder(), output_buffer, result.shape, result.dtype)
    recorder().move(result, output)
    track([result], [output], lambda grads, _: grads)
    return output


def _checked_precision(device: Device, precision: str) -> str:
    if checks.choice("precision", precision, PRECISIONS) == "fast":
        decide_on_matrix_units(device)
    return precision


def _input_gradient(grad: Tensor, weights: Sequence[Weight], precision: str) -> Tensor:
    if isinstance(weights[0], Tensor):
        return grad @ weights[0]
    packed = cast(Sequence[WeightBuffer], weights)
    use = TransposedUse(tuple(each.dtype for each in packed), precision, ragged=packed[0].shape[1] % RUN > 0)
    with proven(grad.device, use):
        return record_transposed_matmul(recorder(), recorder().contiguous(grad), packed, precision)


@tensor_op
def _gradients(
    grad: Tensor,
    input: Tensor,
    weights: Sequence[Weight],
    bias: Tensor | None,
    scale: float,
    precision: str,
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    """Those of `linear`'s input, weight, bias and residual. As one op, they have one trace."""
    scaled = grad if scale == 1 else grad * scale
    columns = input.shape[-1]
    flat = scaled.reshape(input.size // columns, grad.shape[-1])
    return [
        _input_gradient(scaled, weights, precision) if wanted[0] else None,
        flat.T @ input.reshape(len(flat), columns) if wanted[1] else None,
        None if bias is None or not wanted[2] else scaled if bias.ndim > 1 else flat.sum(0),
        grad,
    ]


@traced
def _record_linear(
    active: CommandRecorder,
    input: Tensor,
    weights: Sequence[Weight],
    norm_weight: Tensor | None,
    eps: float | None,
    bias: Tensor | None,
    activation: str | None,
    multiplier: Tensor | None,
    scale: float,
    softcap: float | None,
    residual: Tensor | None,
    precision: str,
    output_buffer: Tensor | None,
    label: str,
) -> Tensor:
    """`linear` with no gradient."""
    device = active.device
    rows, tokens, columns = as_rows("x", input, device)
    matrices = list(map(_matrix, weights))
    for matrix in matrices:
        require_columns("weight", matrix, rows)
    width = sum(matrix.shape[0] for matrix in matrices)
    shape = *input.shape[:-1], width
    epilogue = Epilogue(
        bias=None if bias is None else as_floats("bias", bias, device, shape if bias.ndim > 1 else (width,)),
        activation=None if activation is None else checks.choice("activation", activation, ACTIVATIONS),
        multiplier=None if multiplier is None else _multiplier(multiplier, shape),
        alpha=checks.real("scale", scale),
        limit=None if softcap is None else checks.positive("softcap", softcap),
        soft_limit=softcap is not None,
        residual=None if residual is None else as_floats("residual", residual, device, shape),
    )
    output = output_tensor(active, output_buffer, shape, "f32")
    norm = None if eps is None else _folded(norm_weight, eps, columns, device)
    with proven(device, _use(tokens, matrices, norm, epilogue, precision)):
        return record_matmul(
            active, rows, matrices, output, label=label, norm=norm, epilogue=epilogue, precision=precision
        )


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
) -> Tensor:
    """x · weightᵀ + bias, in f32. The weight is [out, in]; a tuple of packed ones gives their results side by side.
    The bias is [out], or has the result's shape.

    The options are fused into the same dispatch, in this order: `norm`, an `nn.RMSNorm`, is applied to x. The result
    goes through `activation` ("silu", "gelu" in the tanh form, "gelu_erf" or "sigmoid"), is multiplied by `multiplier`
    and by `scale`, is bounded by softcap · tanh(y / softcap), and has `residual` added. `label` names it in a profile.
    """
    active = recorder()
    device = active.device
    are_several = isinstance(weight, tuple) and set(map(type, weight)) == {WeightBuffer}
    given: Any = weight if are_several else [weight]
    input = _floats("x", x, device)
    weights = [_weight("weight", each, device) for each in given]
    shift = None if bias is None else _floats("bias", bias, device)
    factor = None if multiplier is None else _floats("multiplier", multiplier, device)
    addend = None if residual is None else _floats("residual", residual, device)
    norm_weight, eps = (None, None) if norm is None else _norm_operands(norm)
    is_taped = is_taping()

    # The gradient of a norm needs the normed input, and that of a nonlinear ending needs the product. Fused, neither is kept.
    has_nonlinear_ending = activation is not None or factor is not None or softcap is not None
    operands = [input, weights[0], shift, addend, factor, norm_weight]
    if is_taped and (norm is not None or has_nonlinear_ending) and is_tracked(operands):
        normed = _normed(input, norm_weight, eps)
        own_weight: Any = tuple(weights) if are_several else weights[0]
        product = functools.partial(linear, normed, own_weight, shift, precision=precision, label=label)
        if not has_nonlinear_ending:
            return product(scale=scale, residual=addend, output_buffer=output_buffer)
        return _stored(_ended(product(), activation, factor, scale, softcap, addend), output_buffer)

    output = _record_linear(
        active,
        input,
        weights,
        norm_weight,
        eps,
        shift,
        activation,
        factor,
        scale,
        softcap,
        addend,
        _checked_precision(device, precision),
        output_buffer,
        label,
    )
    if is_taped:

        def rule(grads: list[Any], wanted: list[bool]) -> list[Tensor | None]:
            return _gradients(grads[0], input, weights, shift, scale, precision, wanted)

        track([input, weights[0], shift, addend], [output], rule, [input, weights[0], factor, norm_weight])
    return output


def _normed(input: Tensor, weight: Tensor | None, eps: float | None) -> Tensor:
    """A product's norm, if it has one, as an op of its own."""
    if weight is None or eps is None:
        return input
    checks.same_shape("norm's weight", weight.shape, input.shape[-1:])
    return rms_norm(input, weight, eps)


def _ended(
    y: Tensor,
    activation: str | None,
    multiplier: Tensor | None,
    scale: float,
    softcap: float | None,
    residual: Tensor | None,
) -> Tensor:
    """What `linear` does to its product, in plain ops."""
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


def _multiplier(values: Tensor, shape: tuple[int, ...]) -> Strided:
    """Some of the columns of a wider matrix are read where they lie."""
    checks.same_shape("multiplier", values.shape, shape)
    if (
        values.dtype == "f32"
        and values.ndim == 2
        and values.strides[1] == 1
        and values.strides[0] > shape[1]
        and values.size
    ):
        whole = Tensor(values.memory, ((shape[0] - 1) * values.strides[0] + shape[1],), "f32", values.start)
        return Strided(whole, (shape[0], shape[1]), stride=values.strides[0])
    return strided(untracked(lambda: widened(values)).reshape(values.size // shape[-1], shape[-1]))


@traced
def _record_fused_ffn(
    active: CommandRecorder,
    /,
    input: Tensor,
    weights: Sequence[Weight],
    norm_weight: Tensor | None,
    eps: float | None,
    bias: Tensor | None,
    *,
    activation: str,
    alpha: float,
    swiglu_limit: float | None,
    precision: str,
    **options: Any,
) -> Tensor:
    """`fused_ffn` with no gradient. `options` are those of `record_gated`."""
    device = active.device
    rows, tokens, columns = as_rows("x", input, device)
    norm = None if eps is None else _folded(norm_weight, eps, columns, device)
    gate, up = map(_matrix, weights)
    shape = ffn.output_shape(rows, gate, up, options["sizes"])
    epilogue = ffn.gating(activation, alpha, swiglu_limit, optional_floats("bias", bias, device, (*shape, 2)))
    is_named = options["variant"] is not None or options["pipeline_constants"] is not None
    with contextlib.nullcontext() if is_named else proven(device, _use(tokens, [gate, up], norm, epilogue, precision)):
        return ffn.record_gated(active, rows, gate, up, epilogue, norm=norm, precision=precision, **options)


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
    input = _floats("x", x, device)
    gate = _weight("w_gate", w_gate, device)
    up = _weight("w_up", w_up, device)
    biases = None if bias is None else _floats("bias", bias, device)
    norm_weight, eps = (None, None) if norm is None else _norm_operands(norm)
    sizes = ffn.Sizes(batch_size, hidden_size, intermediate_size)
    operands = [input, gate, up, biases, norm_weight]
    is_taped = is_taping()

    def in_plain_ops(precision: str = "exact") -> Tensor:
        normed = _normed(input, norm_weight, eps)
        gates = linear(normed, gate, None if biases is None else biases[..., 0], precision=precision, label="gate")
        ups = linear(normed, up, None if biases is None else biases[..., 1], precision=precision, label="up")
        y = _ended(gates, activation, ups, alpha, softcap=None, residual=None)
        return y if swiglu_limit is None else elementwise.clip(y, -swiglu_limit, swiglu_limit)

    # A checkpoint is taped only in its backward pass, which needs both products. Its first call has checked the options.
    if is_taped and is_checkpointed() and is_tracked(operands):
        y = in_plain_ops(precision)
        return _stored(y.astype("f16") if ffn.output_dtype(input, gate, up) == "f16" else y, output_buffer)

    output = _record_fused_ffn(
        active,
        input,
        [gate, up],
        norm_weight,
        eps,
        biases,
        activation=activation,
        alpha=alpha,
        swiglu_limit=swiglu_limit,
        precision=_checked_precision(device, precision),
        sizes=sizes,
        output_buffer=output_buffer,
        pipeline_constants=pipeline_constants,
        variant=variant,
    )
    if is_taped:
        track_as(in_plain_ops, operands, [output])
    return output
