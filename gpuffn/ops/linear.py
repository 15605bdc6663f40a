"""Products with weights, which may be packed, and all that can be fused into them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, cast

from gpuffn import checks
from gpuffn.data_types import FLOAT32
from gpuffn.errors import ArgumentError
from gpuffn.formats import convert
from gpuffn.kernels import ffn
from gpuffn.kernels.matmul import Epilogue, Norm, record_matmul, require_columns
from gpuffn.kernels.matrix_choice import decide_on_matrix_units
from gpuffn.kernels.operands import (
    Operand,
    WeightOperand,
    as_floats,
    as_rows,
    output_tensor,
)
from gpuffn.kernels.problem import PRECISIONS
from gpuffn.kernels.transposed import record_transposed_matmul
from gpuffn.ops import elementwise
from gpuffn.ops.common import operand, recorder, tensor_op
from gpuffn.ops.gradients import track_as
from gpuffn.ops.matmul import strided
from gpuffn.ops.norms import rms_norm
from gpuffn.ops.shapes import concat
from gpuffn.ops.widening import f32_or_f16, widened
from gpuffn.runtime.device import Device
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tape import is_taping, track, untracked
from gpuffn.runtime.tensor import Tensor, require_device, tensors_device
from gpuffn.runtime.tracing import traced
from gpuffn.runtime.weight import Matrix, Strided, WeightBuffer, as_matrix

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


def _checked_precision(device: Device, precision: str) -> str:
    if checks.choice("precision", precision, PRECISIONS) == "fast":
        decide_on_matrix_units(device)
    return precision


def _input_gradient(grad: Tensor, weights: Sequence[Weight], precision: str) -> Tensor:
    if isinstance(weights[0], Tensor):
        return grad @ weights[0]
    packed = cast(Sequence[WeightBuffer], weights)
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
    rows, _, columns = as_rows("x", input, device)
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
    return record_matmul(active, rows, matrices, output, label=label, norm=norm, epilogue=epilogue, precision=precision)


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
    device = (active := recorder()).device
    are_several = isinstance(weight, tuple) and set(map(type, weight)) == {WeightBuffer}
    given: Any = weight if are_several else [weight]
    input, weights = _floats("x", x, device), [_weight("weight", each, device) for each in given]
    shift = None if bias is None else _floats("bias", bias, device)
    factor = None if multiplier is None else _floats("multiplier", multiplier, device)
    addend = None if residual is None else _floats("residual", residual, device)
    output = _record_linear(
        active,
        input,
        weights,
        None if norm is None else norm.weight,
        None if norm is None else checks.real("eps", norm.eps),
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
    if not is_taping():
        return output

    def rule(grads: list[Any], wanted: list[bool]) -> list[Tensor | None]:
        return _gradients(grads[0], input, weights, shift, scale, precision, wanted)

    def plain() -> Tensor:
        normed = input if norm is None else rms_norm(input, norm.weight, norm.eps)
        y = concat([linear(normed, each) for each in weights], -1) if are_several else linear(normed, weights[0])
        y = y if shift is None else y + shift
        y = y if activation is None else ACTIVATIONS[activation](y)
        y = (y if factor is None else y * factor) * scale
        y = y if softcap is None else softcap * elementwise.tanh(y / softcap)
        return y if addend is None else y + addend

    if all(each is None for each in (norm, activation, factor, softcap)):
        track([input, weights[0], shift, addend], [output], rule, [input, weights[0]])
    else:
        track_as(plain, [input, *weights, shift, factor, addend, norm and norm.weight], [output])
    return output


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


@tensor_op
def fused_ffn(
    x: Operand,
    w_gate: WeightOperand,
    w_up: WeightOperand,
    *,
    activation: str = "silu",
    norm: RMSNormLike | None = None,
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

    The other options are those of `run_fused_ffn`.
    """
    device = (active := recorder()).device
    input, gate, up = _floats("x", x, device), _weight("w_gate", w_gate, device), _weight("w_up", w_up, device)
    rows, _, columns = as_rows("x", input, device)
    folded = None if norm is None else _folded(norm.weight, norm.eps, columns, device)
    sizes: Sequence[int | None] = batch_size, hidden_size, intermediate_size
    options = (
        activation,
        alpha,
        swiglu_limit,
        output_buffer,
        pipeline_constants,
        variant,
        _checked_precision(device, precision),
    )
    output = ffn.record_gated(active, rows, folded, _matrix(gate), _matrix(up), sizes, *options)
    if not is_taping():
        return output

    def plain() -> Tensor:
        normed = input if norm is None else rms_norm(input, norm.weight, norm.eps)
        y = ACTIVATIONS[activation](linear(normed, gate)) * linear(normed, up)
        y = y if alpha == 1 else y * alpha
        return y if swiglu_limit is None else elementwise.clip(y, -swiglu_limit, swiglu_limit)

    track_as(plain, [input, gate, up, norm and norm.weight], [output])
    return output
