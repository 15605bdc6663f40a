"""input · weightᵀ + bias."""

from collections.abc import Mapping

from gpuffn.ops.matmul import Epilogue, record_product, require_columns
from gpuffn.ops.operands import Operand, WeightOperand, as_rows, optional_floats
from gpuffn.runtime.op import op, runner
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import Tensor
from gpuffn.runtime.weight import as_matrix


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
    return record_product(
        recorder,
        input,
        [matrix],
        output,
        label="linear",
        epilogue=epilogue,
        variant=variant,
        constants=pipeline_constants,
    )


run_linear = runner(record_linear)
