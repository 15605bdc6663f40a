"""What lies below `linear` and `fused_ffn`: their operands, their launchers under proof, and their gradients."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol, cast

from gpuffn import checks
from gpuffn.data_types import FLOAT32
from gpuffn.errors import ArgumentError, ArgumentTypeError
from gpuffn.formats import convert
from gpuffn.formats.format import RUN
from gpuffn.kernels import ffn
from gpuffn.kernels.gate import record_gate_backward
from gpuffn.kernels.matmul import Epilogue, Norm, problem_of, record_matmul, record_matmul_backward, require_columns
from gpuffn.kernels.matrix_choice import decide_on_matrix_units
from gpuffn.kernels.operands import Operand, WeightOperand, as_floats, as_rows, optional_floats, output_tensor
from gpuffn.kernels.problem import PRECISIONS
from gpuffn.kernels.transposed import record_transposed_matmul
from gpuffn.ops.common import operand, recorder, tensor_op
from gpuffn.ops.matmul import strided
from gpuffn.ops.widening import f32_or_f16, widened
from gpuffn.runtime.device import Device
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tape import untracked
from gpuffn.runtime.tensor import Tensor, as_tensor, require_device, tensors_device
from gpuffn.runtime.tracing import traced
from gpuffn.runtime.weight import Matrix, Strided, WeightBuffer, as_matrix
from gpuffn.verify.families import GATE_GRADIENT, LONG_PRODUCT
from gpuffn.verify.products import MatmulUse, TransposedUse
from gpuffn.verify.proof import proven

Weight = WeightBuffer | Tensor
_ACTIVATIONS = ("silu", "sigmoid", "gelu", "gelu_erf")


class RMSNormLike(Protocol):
    """Such as `nn.RMSNorm`."""

    @property
    def weight(self) -> Tensor: ...

    @property
    def eps(self) -> float: ...


class FFNGrads(NamedTuple):
    grad_input: Tensor
    grad_gate: Tensor
    grad_up: Tensor


# Operands


def as_weight(name: str, value: WeightOperand, device: Device) -> Weight:
    """An array is packed and uploaded."""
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


def as_activations(name: str, value: Operand, device: Device) -> Tensor:
    """A model's operands are all f32 tensors, and finding the open recorder again for each would slow its prefill."""
    if isinstance(value, Tensor) and value.dtype is FLOAT32 and value.memory.device is device:
        return value
    return f32_or_f16(name, value)


def as_norm(norm: RMSNormLike) -> Norm:
    """A LayerNorm has a weight and an eps too, so it is told apart by its attribute `bias`."""
    if isinstance(norm, Norm):
        return norm
    if hasattr(norm, "bias") or not (hasattr(norm, "weight") and hasattr(norm, "eps")):
        raise ArgumentTypeError(
            f"norm must be an nn.RMSNorm, got {type(norm).__name__}. Apply any other norm to x before the call."
        )
    return Norm(norm.weight, checks.real("eps", norm.eps))


def checked_precision(device: Device, precision: str) -> str:
    if checks.choice("precision", precision, PRECISIONS) == "fast":
        decide_on_matrix_units(device)
    return precision


def _as_matrix(weight: Weight) -> Matrix:
    return weight if isinstance(weight, WeightBuffer) else strided(weight)


def _contiguous_norm(norm: Norm | None, columns: int, device: Device) -> Norm | None:
    if norm is None:
        return None
    inv_rms = None if norm.inv_rms is None else as_tensor("inv_rms", norm.inv_rms, device, "f32")
    return replace(norm, weight=as_floats("norm's weight", norm.weight, device, (columns,)), inv_rms=inv_rms)


def _as_multiplier(values: Tensor, shape: tuple[int, ...]) -> Strided:
    """Some of the columns of a wider matrix are read where they lie."""
    checks.same_shape("multiplier", values.shape, shape)
    if values.dtype == "f32" and values.ndim == 2 and values.size:
        rows, columns = shape
        row_stride, column_stride = values.strides
        if column_stride == 1 and row_stride > columns:
            whole = Tensor(values.memory, ((rows - 1) * row_stride + columns,), "f32", values.start)
            return Strided(whole, (rows, columns), stride=row_stride)
    return strided(untracked(lambda: widened(values)).reshape(values.size // shape[-1], shape[-1]))


# Launchers


def _proof(
    rows: Tensor, matrices: Sequence[Matrix], norm: Norm | None, epilogue: Epilogue, precision: str, is_named: bool
) -> contextlib.AbstractContextManager[None]:
    """A schedule that the caller has named runs unchecked, since no other may take its place."""
    if is_named:
        return contextlib.nullcontext()
    use = MatmulUse(
        problem_of(rows.size // rows.shape[-1], matrices, epilogue.gated, precision),
        norm=norm is not None,
        bias=epilogue.bias is not None,
        activation=epilogue.activation,
        multiplier=epilogue.multiplier is not None,
        soft_limit=epilogue.soft_limit,
        residual=epilogue.residual is not None,
        plain=all(isinstance(matrix, Strided) for matrix in matrices),
    )
    return proven(rows.device, use)


@traced
def launch_linear(
    active: CommandRecorder,
    input: Tensor,
    weights: Sequence[Weight],
    *,
    norm: Norm | None = None,
    bias: Tensor | None = None,
    activation: str | None = None,
    multiplier: Tensor | None = None,
    scale: float = 1.0,
    softcap: float | None = None,
    residual: Tensor | None = None,
    precision: str = "exact",
    output_buffer: Tensor | None = None,
    label: str = "linear",
    pipeline_constants: Mapping[str, int] | None = None,
    variant: str | None = None,
) -> Tensor:
    """`linear` with no gradient."""
    device = active.device
    rows, _, columns = as_rows("x", input, device)
    matrices = list(map(_as_matrix, weights))
    for matrix in matrices:
        require_columns("weight", matrix, rows)
    width = sum(matrix.shape[0] for matrix in matrices)
    shape = *input.shape[:-1], width
    bias_shape = shape if bias is not None and bias.ndim > 1 else (width,)
    epilogue = Epilogue(
        bias=optional_floats("bias", bias, device, bias_shape),
        activation=None if activation is None else checks.choice("activation", activation, _ACTIVATIONS),
        multiplier=None if multiplier is None else _as_multiplier(multiplier, shape),
        alpha=checks.real("scale", scale),
        limit=None if softcap is None else checks.positive("softcap", softcap),
        soft_limit=softcap is not None,
        residual=optional_floats("residual", residual, device, shape),
    )
    output = output_tensor(active, output_buffer, shape, "f32")
    norm = _contiguous_norm(norm, columns, device)
    with _proof(rows, matrices, norm, epilogue, precision, variant is not None or pipeline_constants is not None):
        return record_matmul(
            active,
            rows,
            matrices,
            output,
            label=label,
            norm=norm,
            epilogue=epilogue,
            variant=variant,
            constants=pipeline_constants,
            precision=precision,
        )


@traced
def launch_fused_ffn(
    active: CommandRecorder,
    input: Tensor,
    gate: Weight,
    up: Weight,
    *,
    norm: Norm | None,
    bias: Tensor | None,
    activation: str,
    alpha: float,
    swiglu_limit: float | None,
    precision: str,
    sizes: ffn.Sizes,
    output_buffer: Tensor | None,
    pipeline_constants: Mapping[str, int] | None,
    variant: str | None,
) -> Tensor:
    """`fused_ffn` with no gradient."""
    device = active.device
    rows, _, columns = as_rows("x", input, device)
    norm = _contiguous_norm(norm, columns, device)
    matrices = [_as_matrix(gate), _as_matrix(up)]
    shape = ffn.output_shape(rows, gate, up, sizes)
    epilogue = ffn.gating(activation, alpha, swiglu_limit, optional_floats("bias", bias, device, (*shape, 2)))
    output = output_tensor(active, output_buffer, shape, ffn.output_dtype(rows, gate, up))
    if output.memory is rows.memory:
        raise ArgumentError("output_buffer must not share memory with input, which is still read as it is written")
    with _proof(rows, matrices, norm, epilogue, precision, variant is not None or pipeline_constants is not None):
        return record_matmul(
            active,
            rows,
            matrices,
            output,
            label="fused_ffn",
            norm=norm,
            epilogue=epilogue,
            variant=variant,
            constants=pipeline_constants,
            precision=precision,
        )


# Gradients


def _input_gradient(grad: Tensor, weights: Sequence[Weight], precision: str) -> Tensor:
    if isinstance(weights[0], Tensor):
        return grad @ weights[0]
    packed = cast(Sequence[WeightBuffer], weights)
    use = TransposedUse(tuple(each.dtype for each in packed), precision, ragged=packed[0].shape[1] % RUN > 0)
    with proven(grad.device, use):
        return record_transposed_matmul(recorder(), recorder().contiguous(grad), packed, precision)


@tensor_op
def linear_gradients(
    grad: Tensor,
    input: Tensor,
    weights: Sequence[Weight],
    wanted: Sequence[bool],
    *,
    has_bias_for_each_row: bool = False,
    scale: float = 1.0,
    precision: str = "exact",
) -> list[Tensor | None]:
    """Those of `linear`'s input, weight and bias, as far as they are `wanted`. As one op, they have one trace."""
    scaled = grad if scale == 1 else grad * scale
    columns = input.shape[-1]
    flat = scaled.reshape(input.size // columns, grad.shape[-1])
    grad_input = _input_gradient(scaled, weights, precision) if wanted[0] else None
    grad_weight = flat.T @ input.reshape(len(flat), columns) if wanted[1] else None
    grad_bias = None
    if wanted[2]:
        grad_bias = scaled if has_bias_for_each_row else flat.sum(0)
    return [grad_input, grad_weight, grad_bias]


@tensor_op
def ffn_gradients(grad: Tensor, input: Tensor, gate: Tensor, up: Tensor, activation: str) -> FFNGrads:
    """Those of act(input · gateᵀ) · (input · upᵀ). The fused kernel keeps neither product, so both are made again."""
    active = recorder()
    rows = active.contiguous(input)
    gates = launch_linear(active, rows, [gate], label="gate")
    ups = launch_linear(active, rows, [up], label="up")
    with proven(active.device, GATE_GRADIENT):
        grad_gates, grad_ups = record_gate_backward(active, active.contiguous(grad), gates, ups, activation)
    grad_input = active.empty(input.shape)
    with proven(active.device, LONG_PRODUCT):
        grad_gate = record_matmul_backward(active, Strided.of(grad_gates), rows, strided(gate), grad_input)
        grad_up = record_matmul_backward(active, Strided.of(grad_ups), rows, strided(up), grad_input, accumulate=True)
    return FFNGrads(grad_input, grad_gate, grad_up)
