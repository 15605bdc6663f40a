"""Products with weights, which may be packed, and all that can be fused into them."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from gpuffn import checks
from gpuffn.errors import ArgumentError
from gpuffn.formats import convert
from gpuffn.kernels import ffn
from gpuffn.kernels.matmul import Epilogue, Norm, record_long_matmul, record_matmul, require_columns
from gpuffn.kernels.operands import (
    MAX_COLUMNS,
    Operand,
    WeightOperand,
    as_floats,
    as_rows,
    chunks,
    optional_floats,
    output_tensor,
)
from gpuffn.kernels.schedules import PRECISIONS
from gpuffn.ops import elementwise
from gpuffn.ops.common import float_operand, operand, recorder, tensor_op
from gpuffn.ops.gradients import track_as
from gpuffn.ops.indexing import unpacked
from gpuffn.ops.matmul import strided
from gpuffn.ops.norms import rms_norm
from gpuffn.ops.shapes import concat
from gpuffn.runtime.tape import track
from gpuffn.runtime.tensor import Tensor
from gpuffn.runtime.weight import Matrix, Strided, WeightBuffer, as_matrix

Weight = WeightBuffer | Tensor
_UNPACKED_WEIGHTS = 1 << 22  # at a time, for a gradient
_ACTIVATIONS = {"silu": elementwise.silu, "sigmoid": elementwise.sigmoid, "gelu": lambda x: elementwise.gelu(x, "tanh")}


class RMSNormLike(Protocol):
    """Such as `nn.RMSNorm`."""

    @property
    def weight(self) -> Tensor: ...

    @property
    def eps(self) -> float: ...


def _weight(name: str, value: WeightOperand) -> Weight:
    if isinstance(value, Tensor):
        if operand(name, value).ndim != 2 or not value.size:
            raise ArgumentError(f"{name} must be a matrix of shape [out, in] that is not empty, got {value.shape}")
        return value
    packed = as_matrix(
        name, value if isinstance(value, WeightBuffer) else convert.matrix(name, value), recorder().device
    )
    assert isinstance(packed, WeightBuffer)
    return packed


def _matrix(weight: Weight) -> Matrix:
    return weight if isinstance(weight, WeightBuffer) else strided(weight)


def _folded(norm: RMSNormLike | None, columns: int) -> Norm | None:
    return (
        None if norm is None else Norm(as_floats("norm's weight", norm.weight, recorder().device, (columns,)), norm.eps)
    )


def _input_gradient(grad: Tensor, weight: Weight) -> Tensor:
    """grad · weight. A packed weight is unpacked a few rows at a time."""
    if isinstance(weight, Tensor):
        return grad @ weight
    (rows, columns), slopes = weight.shape, Strided.of(recorder().contiguous(grad))
    result = recorder().empty((*grad.shape[:-1], columns))
    for first, count in chunks(rows, min(MAX_COLUMNS, max(1, _UNPACKED_WEIGHTS // columns))) if grad.size else ():
        values = Strided.of(unpacked(weight, range(first, first + count)))
        record_long_matmul(recorder(), slopes.columns(first, first + count), values.T, result, "grad_input", first > 0)
    return result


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

    The options are fused into the same dispatch, in this order: `norm`, an `nn.RMSNorm`, is applied to x. The result
    goes through `activation` ("silu", "gelu" in the tanh form, or "sigmoid"), is multiplied by `multiplier` and by
    `scale`, is bounded by softcap · tanh(y / softcap), and has `residual` added. `label` names it in a profile.
    """
    device, input = recorder().device, float_operand("x", x)
    are_several = isinstance(weight, tuple) and all(isinstance(each, WeightBuffer) for each in weight)
    weights = [_weight("weight", each) for each in (weight if are_several else [weight])]  # type: ignore[union-attr]
    shift, factor, addend = (
        None if value is None else float_operand(name, value)
        for name, value in [("bias", bias), ("multiplier", multiplier), ("residual", residual)]
    )
    (rows, _, columns), matrices = as_rows("x", input, device), list(map(_matrix, weights))
    for matrix in matrices:
        require_columns("weight", matrix, rows)
    shape = *input.shape[:-1], sum(matrix.shape[0] for matrix in matrices)
    epilogue = Epilogue(
        bias=optional_floats("bias", shift, device, shape[-1:]),
        activation=None if activation is None else checks.choice("activation", activation, _ACTIVATIONS),
        multiplier=None if factor is None else _multiplier(factor, shape),
        alpha=checks.real("scale", scale),
        limit=None if softcap is None else checks.positive("softcap", softcap),
        soft_limit=softcap is not None,
        residual=optional_floats("residual", addend, device, shape),
    )
    output = output_tensor(recorder(), output_buffer, shape, "f32")
    options: dict[str, Any] = {
        "norm": _folded(norm, columns),
        "precision": checks.choice("precision", precision, PRECISIONS),
    }
    record_matmul(recorder(), rows, matrices, output, label=label, epilogue=epilogue, **options)

    def rule(grads: list[Any], wanted: list[bool]) -> list[Tensor | None]:
        flat = grads[0].reshape(input.size // columns, shape[-1])
        return [
            _input_gradient(grads[0], weights[0]) if wanted[0] else None,
            flat.T @ input.reshape(len(flat), columns) if wanted[1] else None,
            flat.sum(0) if wanted[2] else None,
            grads[0],
        ]

    def plain() -> Tensor:
        normed = input if norm is None else rms_norm(input, norm.weight, norm.eps)
        y = concat([linear(normed, each) for each in weights], -1) if are_several else linear(normed, weights[0])
        y = y if shift is None else y + shift
        y = y if activation is None else _ACTIVATIONS[activation](y)
        y = (y if factor is None else y * factor) * scale
        y = y if softcap is None else softcap * elementwise.tanh(y / softcap)
        return y if addend is None else y + addend

    if norm is activation is factor is softcap is None and scale == 1 and not are_several:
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
    return strided(values.reshape(values.size // shape[-1], shape[-1]))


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
    input, gate, up = float_operand("x", x), _weight("w_gate", w_gate), _weight("w_up", w_up)
    rows, _, columns = as_rows("x", input, recorder().device)
    sizes: Sequence[int | None] = batch_size, hidden_size, intermediate_size
    options = (
        activation,
        alpha,
        swiglu_limit,
        output_buffer,
        pipeline_constants,
        variant,
        checks.choice("precision", precision, PRECISIONS),
    )
    output = ffn.record_gated(recorder(), rows, _folded(norm, columns), _matrix(gate), _matrix(up), sizes, *options)

    def plain() -> Tensor:
        normed = input if norm is None else rms_norm(input, norm.weight, norm.eps)
        y = _ACTIVATIONS[activation](linear(normed, gate)) * linear(normed, up)
        y = y if alpha == 1 else y * alpha
        return y if swiglu_limit is None else elementwise.clip(y, -swiglu_limit, swiglu_limit)

    track_as(plain, [input, gate, up, norm and norm.weight], [output])
    return output
