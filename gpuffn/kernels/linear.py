"""input · weightᵀ + bias."""

from collections.abc import Mapping
from typing import NamedTuple

from gpuffn.kernels.matmul import Epilogue, record_long_matmul, record_matmul, require_columns
from gpuffn.kernels.operands import Operand, WeightOperand, as_floats, as_rows, optional_floats, trainable
from gpuffn.kernels.reduce import record_column_sum
from gpuffn.runtime.op import op
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import Tensor, as_tensor
from gpuffn.runtime.weight import Strided, as_matrix


@op
def record_linear(
    recorder: CommandRecorder,
    input: Operand,
    weight: WeightOperand,
    bias: Operand | None = None,
    *,
    pipeline_constants: Mapping[str, int] | None = None,
    variant: str | None = None,
) -> Tensor:
    """input · weightᵀ + bias, in f32. `variant` and `pipeline_constants` are as for the fused FFN."""
    input, _, _ = as_rows("input", input, recorder.device)
    matrix = as_matrix("weight", weight, recorder.device)
    require_columns("weight", matrix, input)
    epilogue = Epilogue(bias=optional_floats("bias", bias, recorder.device, matrix.shape[:1]))
    output = recorder.empty((*input.shape[:-1], matrix.shape[0]))
    return record_matmul(
        recorder,
        input,
        [matrix],
        output,
        label="linear",
        epilogue=epilogue,
        variant=variant,
        constants=pipeline_constants,
    )


class LinearGrads(NamedTuple):
    grad_input: Tensor
    grad_weight: Tensor
    grad_bias: Tensor


def record_matmul_backward(
    recorder: CommandRecorder,
    grad_output: Strided,
    input: Tensor,
    weight: Strided,
    grad_input: Tensor,
    accumulate: bool = False,
) -> Tensor:
    """Write the gradient of input · weightᵀ for the input, or add it, and return the one for the weight."""
    record_long_matmul(recorder, grad_output, weight.T, grad_input, "grad_input", accumulate)
    return record_long_matmul(recorder, grad_output.T, Strided.of(input).T, recorder.empty(weight.shape), "grad_weight")


@op
def record_linear_backward(
    recorder: CommandRecorder, grad_output: Operand, input: Operand, weight: Operand
) -> LinearGrads:
    """The gradients of input · weightᵀ + bias, for the input, the weight and the bias."""
    input, _, _ = as_rows("input", as_tensor("input", input, recorder.device, "f32"), recorder.device)
    matrix = trainable("weight", weight, recorder.device)
    require_columns("weight", matrix, input)
    grad_output = as_floats("grad_output", grad_output, recorder.device, (*input.shape[:-1], matrix.shape[0]), ("f32",))
    grad_input = recorder.empty(input.shape)
    grad_weight = record_matmul_backward(recorder, Strided.of(grad_output), input, matrix, grad_input)
    return LinearGrads(grad_input, grad_weight, record_column_sum(recorder, grad_output))
