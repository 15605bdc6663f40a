"""RMSNorm, and its stats for a product that folds the norm in."""

from typing import NamedTuple

from gpuffn import checks
from gpuffn.kernels.families import family_of
from gpuffn.kernels.operands import (
    Operand,
    as_floats,
    as_rows,
    groups,
    optional_floats,
    power_of_two,
    row_chunks,
    row_span,
)
from gpuffn.kernels.reduce import record_column_sum
from gpuffn.kernels.rows import row_launch
from gpuffn.runtime.bindings import Read, Write
from gpuffn.runtime.kernel import builtin
from gpuffn.runtime.op import op
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import Tensor

_BACKWARD_ROWS = 8  # as in the shader
_OPTIONAL = Read("float", quads=True, optional=True)
RMSNORM = builtin(
    "rmsnorm.wgsl",
    {
        "input": Read("float", quads=True),
        "pre_residual": _OPTIONAL,
        "weight": _OPTIONAL,
        "residual": _OPTIONAL,
        "output": Write(quads=True, optional=True),
        "inv_rms": Write(optional=True),
    },
    {"rows": "u32", "columns": "u32", "eps": "f32", "weight_offset": "f32", "scale": "f32"},
)
RMSNORM_BACKWARD = builtin(
    "rmsnorm_backward.wgsl",
    dict.fromkeys(["grad_output", "input", "weight"], Read("float", quads=True))
    | dict.fromkeys(["grad_input", "partial_sums"], Write(quads=True)),
    {"rows": "u32", "columns": "u32", "eps": "f32", "weight_offset": "f32"},
)


class RMSNormGrads(NamedTuple):
    grad_input: Tensor
    grad_weight: Tensor


class RMSNormStats(NamedTuple):
    """The sum that is to be normed, and 1 / √(mean of squares + eps) for each of its rows."""

    prenorm_sum: Tensor
    """input + residual. With no residual it is the input itself."""
    inv_rms: Tensor
    """One value a row."""


def _record(
    recorder: CommandRecorder,
    label: str,
    rows: int,
    columns: int,
    eps: float,
    matrices: dict[str, Tensor | None],
    inv_rms: Tensor | None = None,
    weight: Tensor | None = None,
    weight_offset: bool = False,
    scale: float = 1.0,
) -> None:
    eps = checks.real("eps", eps, 0.0)
    for first, count in row_chunks(recorder.device, rows, columns):
        workgroups, options = row_launch(recorder.device, count, columns)
        RMSNORM.record(
            recorder,
            workgroups,
            label=label,
            **options,
            **{name: row_span(matrix, first, count, columns) for name, matrix in matrices.items()},  # type: ignore[arg-type]
            inv_rms=row_span(inv_rms, first, count),
            weight=weight,
            rows=count,
            columns=columns,
            eps=eps,
            weight_offset=1.0 if weight_offset else 0.0,
            scale=scale,
        )


@op
def record_rmsnorm_stats(
    recorder: CommandRecorder, input: Operand, residual: Operand | None = None, eps: float = 1e-6
) -> RMSNormStats:
    """s = input + residual, and inv_rms = 1 / √(mean(s²) + eps) for each row."""
    input, rows, columns = as_rows("input", input, recorder.device)
    residual = optional_floats("residual", residual, recorder.device, input.shape)
    total = recorder.empty(input.shape) if residual is not None else None
    inv_rms = recorder.empty(input.shape[:-1])
    matrices = {"input": input, "pre_residual": residual, "output": total}
    _record(recorder, "rmsnorm_stats", rows, columns, eps, matrices, inv_rms)
    return RMSNormStats(input if total is None else total, inv_rms)


@op
def record_rmsnorm(
    recorder: CommandRecorder,
    input: Operand,
    weight: Operand,
    eps: float = 1e-6,
    *,
    pre_residual: Operand | None = None,
    residual: Operand | None = None,
    output_scale: float = 1.0,
    rmsnorm_weight_offset: bool = False,
) -> Tensor:
    """(s · inv_rms · w + residual) · output_scale in f32, where s = input + pre_residual.

    With `rmsnorm_weight_offset`, w is 1 + weight.
    """
    device = recorder.device
    input, rows, columns = as_rows("input", input, device)
    weight = as_floats("weight", weight, device, (columns,))
    scale = checks.real("output_scale", output_scale)
    output = recorder.empty(input.shape)
    matrices = {
        "input": input,
        "pre_residual": optional_floats("pre_residual", pre_residual, device, input.shape),
        "residual": optional_floats("residual", residual, device, input.shape),
        "output": output,
    }
    _record(recorder, "rmsnorm", rows, columns, eps, matrices, None, weight, rmsnorm_weight_offset, scale)
    return output


@op
def record_rmsnorm_backward(
    recorder: CommandRecorder,
    grad_output: Operand,
    input: Operand,
    weight: Operand,
    eps: float = 1e-6,
    *,
    rmsnorm_weight_offset: bool = False,
) -> RMSNormGrads:
    """The gradients of RMSNorm, for the input and the weight."""
    device, eps = recorder.device, checks.real("eps", eps, 0.0)
    input, rows, columns = as_rows("input", input, device)
    grad_output = as_floats("grad_output", grad_output, device, input.shape)
    weight = as_floats("weight", weight, device, (columns,))
    size = min(256, max(32, power_of_two(columns // 4))) if family_of(device).cooperative else 8
    pieces, done = list(row_chunks(device, rows, columns)), 0
    grad_input = recorder.empty(input.shape)
    partial_sums = recorder.empty((sum(groups(count, _BACKWARD_ROWS) for _, count in pieces), columns))
    for first, count in pieces:
        workgroups = groups(count, _BACKWARD_ROWS)
        RMSNORM_BACKWARD.record(
            recorder,
            workgroups,
            constants={"WORKGROUP_SIZE": size, "LANES": size},
            template={"quads": columns % 4 == 0},
            grad_output=row_span(grad_output, first, count, columns),
            input=row_span(input, first, count, columns),
            weight=weight,
            grad_input=row_span(grad_input, first, count, columns),
            partial_sums=row_span(partial_sums, done, workgroups, columns),
            rows=count,
            columns=columns,
            eps=eps,
            weight_offset=1.0 if rmsnorm_weight_offset else 0.0,
        )
        done += workgroups
    return RMSNormGrads(grad_input, record_column_sum(recorder, partial_sums))
