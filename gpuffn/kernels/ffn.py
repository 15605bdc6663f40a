"""The fused FFN: gate, up, activation and product in one dispatch."""

from collections.abc import Mapping
from typing import NamedTuple

from gpuffn import checks
from gpuffn.errors import ArgumentError
from gpuffn.kernels.gate import record_gate_backward
from gpuffn.kernels.linear import record_linear, record_matmul_backward
from gpuffn.kernels.matmul import Epilogue, Norm, record_matmul, require_columns
from gpuffn.kernels.operands import Operand, WeightOperand, as_floats, as_rows, output_tensor, trainable
from gpuffn.runtime.op import op
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import Tensor, as_tensor
from gpuffn.runtime.weight import Matrix, Strided, WeightBuffer, as_matrix

ACTIVATIONS = ("silu", "gelu")


class Sizes(NamedTuple):
    """What the caller expects of the operands' shapes. None stands for any size."""

    batch_size: int | None = None
    hidden_size: int | None = None
    intermediate_size: int | None = None


def gating(activation: str, alpha: float, swiglu_limit: float | None, bias: Tensor | None = None) -> Epilogue:
    """The fused FFN's options, checked."""
    checks.choice("activation", activation, ACTIVATIONS)
    if swiglu_limit is not None:
        swiglu_limit = checks.positive("swiglu_limit", swiglu_limit)
        if activation != "silu":
            raise ArgumentError(f"swiglu_limit needs the activation 'silu', got {activation!r}")
    return Epilogue(bias, activation, gated=True, alpha=checks.real("alpha", alpha), limit=swiglu_limit)


def output_shape(input: Tensor, gate: Matrix | Tensor, up: Matrix | Tensor, sizes: Sizes) -> tuple[int, ...]:
    """Raises unless the operands fit one another and `sizes`."""
    require_columns("w_gate", gate, input)
    checks.same_shape("w_up", up.shape, gate.shape)
    intermediate, hidden = gate.shape
    actual = Sizes(input.size // hidden, hidden, intermediate)
    for name, size, given in zip(Sizes._fields, actual, sizes, strict=True):
        if given is not None and checks.integer(name, given, 0) != size:
            raise ArgumentError(f"{name} must be {size}, as the operands' shapes have it, got {given}")
    return *input.shape[:-1], intermediate


def output_dtype(input: Tensor, gate: Matrix | Tensor, up: Matrix | Tensor) -> str:
    """It is f16 where the input is, and both weights are packed so."""
    are_packed = isinstance(gate, WeightBuffer) and isinstance(up, WeightBuffer)
    return "f16" if are_packed and input.dtype == gate.dtype == up.dtype == "f16" else "f32"


def record_gated(
    recorder: CommandRecorder,
    input: Tensor,
    gate: Matrix,
    up: Matrix,
    epilogue: Epilogue,
    *,
    sizes: Sizes,
    norm: Norm | None = None,
    output_buffer: Tensor | None = None,
    pipeline_constants: Mapping[str, int] | None = None,
    variant: str | None = None,
    precision: str = "exact",
) -> Tensor:
    output = output_tensor(recorder, output_buffer, output_shape(input, gate, up, sizes), output_dtype(input, gate, up))
    if output.memory is input.memory:
        raise ArgumentError("output_buffer must not share memory with input, which is still read as it is written")
    return record_matmul(
        recorder,
        input,
        [gate, up],
        output,
        label="fused_ffn",
        norm=norm,
        epilogue=epilogue,
        variant=variant,
        constants=pipeline_constants,
        precision=precision,
    )


@op
def record_fused_ffn(
    recorder: CommandRecorder,
    input: Operand,
    w_gate: WeightOperand,
    w_up: WeightOperand,
    hidden_size: int | None = None,
    intermediate_size: int | None = None,
    *,
    batch_size: int | None = None,
    activation: str = "silu",
    alpha: float = 1.0,
    swiglu_limit: float | None = None,
    output_buffer: Tensor | None = None,
    pipeline_constants: Mapping[str, int] | None = None,
    variant: str | None = None,
) -> Tensor:
    """clamp(act(x · w_gateᵀ) · (x · w_upᵀ) · alpha, ±swiglu_limit), of shape [..., I].

    Sizes come from the shapes; those that are given must agree. The output is f32, or f16 where the input and both
    weights are. `variant` names a schedule, and `pipeline_constants` sets its WGSL overrides.
    """
    input, _, _ = as_rows("input", input, recorder.device)
    gate, up = as_matrix("w_gate", w_gate, recorder.device), as_matrix("w_up", w_up, recorder.device)
    return record_gated(
        recorder,
        input,
        gate,
        up,
        gating(activation, alpha, swiglu_limit),
        sizes=Sizes(batch_size, hidden_size, intermediate_size),
        norm=None,
        output_buffer=output_buffer,
        pipeline_constants=pipeline_constants,
        variant=variant,
    )


@op
def record_fused_ffn_from_rmsnorm_stats(
    recorder: CommandRecorder,
    input: Operand,
    inv_rms: Operand,
    norm_weight: Operand,
    w_gate: WeightOperand,
    w_up: WeightOperand,
    hidden_size: int | None = None,
    intermediate_size: int | None = None,
    *,
    rmsnorm_weight_offset: bool = False,
    batch_size: int | None = None,
    activation: str = "silu",
    alpha: float = 1.0,
    swiglu_limit: float | None = None,
    output_buffer: Tensor | None = None,
    pipeline_constants: Mapping[str, int] | None = None,
    variant: str | None = None,
) -> Tensor:
    """The fused FFN of input · inv_rms · w, where w is `norm_weight`, or 1 + `norm_weight` with the offset."""
    input, rows, columns = as_rows("input", input, recorder.device)
    inv_rms = as_tensor("inv_rms", inv_rms, recorder.device, "f32")
    if inv_rms.size != rows:
        raise ArgumentError(f"inv_rms must have one value for each of the {rows} rows, got shape {inv_rms.shape}")
    weight = as_floats("norm_weight", norm_weight, recorder.device, (columns,))
    norm = Norm(weight, offset=rmsnorm_weight_offset, inv_rms=inv_rms)
    gate, up = as_matrix("w_gate", w_gate, recorder.device), as_matrix("w_up", w_up, recorder.device)
    return record_gated(
        recorder,
        input,
        gate,
        up,
        gating(activation, alpha, swiglu_limit),
        sizes=Sizes(batch_size, hidden_size, intermediate_size),
        norm=norm,
        output_buffer=output_buffer,
        pipeline_constants=pipeline_constants,
        variant=variant,
    )


class FFNGrads(NamedTuple):
    grad_input: Tensor
    grad_gate: Tensor
    grad_up: Tensor


@op
def record_fused_ffn_backward(
    recorder: CommandRecorder,
    grad_output: Operand,
    input: Operand,
    w_gate: Operand,
    w_up: Operand,
    *,
    activation: str = "silu",
) -> FFNGrads:
    """The gradients of act(x · w_gateᵀ) · (x · w_upᵀ). The fused kernel keeps neither product, so both are made again."""
    device, activation = recorder.device, checks.choice("activation", activation, ACTIVATIONS)
    input, _, _ = as_rows("input", as_tensor("input", input, device, "f32"), device)
    gate, up = trainable("w_gate", w_gate, device), trainable("w_up", w_up, device)
    require_columns("w_gate", gate, input)
    checks.same_shape("w_up", up.shape, gate.shape)
    grad_output = as_floats("grad_output", grad_output, device, (*input.shape[:-1], gate.shape[0]))
    products = [record_linear(recorder, input, weight.tensor) for weight in (gate, up)]
    grads = record_gate_backward(recorder, grad_output, products[0], products[1], activation)
    grad_input = recorder.empty(input.shape)
    grad_gate = record_matmul_backward(recorder, Strided.of(grads[0]), input, gate, grad_input)
    return FFNGrads(
        grad_input, grad_gate, record_matmul_backward(recorder, Strided.of(grads[1]), input, up, grad_input, True)
    )
