"""RMSNorm, its stats for a product that folds the norm in, and its backward pass, which LayerNorm shares."""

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
from gpuffn.kernels.reduce import record_column_sum, record_two_column_sums
from gpuffn.kernels.rows import row_launch
from gpuffn.runtime.bindings import Read, Write
from gpuffn.runtime.device import Device
from gpuffn.runtime.kernel import builtin
from gpuffn.runtime.op import op
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import Tensor

_BACKWARD_ROWS = 8
_CENTERED_BACKWARD_ROWS = 4  # LayerNorm keeps more for each row, and eight would not fit an Intel GPU's registers.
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
    {
        "grad_output": Read("float", quads=True),
        "input": Read("float", quads=True),
        "weight": _OPTIONAL,
        "centers": Read(optional=True),
        "grad_input": Write(quads=True),
        "partial_sums": Write(quads=True),
        "bias_sums": Write(quads=True, optional=True),
    },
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


def backward_lanes(device: Device, columns: int) -> int:
    """The invocations that share a row in the backward pass."""
    return min(256, max(32, power_of_two(columns // 4))) if family_of(device).cooperative else 8


def _record_backward(
    recorder: CommandRecorder,
    grad_output: Tensor,
    input: Tensor,
    weight: Tensor | None,
    eps: float,
    weight_offset: bool = False,
    centers: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The input's gradient, and rows that add up to the weight's. With `centers`, also those for the bias."""
    device = recorder.device
    columns = input.shape[-1]
    size = backward_lanes(device, columns)
    block_rows = _BACKWARD_ROWS if centers is None else _CENTERED_BACKWARD_ROWS
    pieces = list(row_chunks(device, input.size // columns, columns))
    grad_input = recorder.empty(input.shape)
    partial_sums = recorder.empty((sum(groups(count, block_rows) for _, count in pieces), columns))
    bias_sums = None if centers is None else recorder.empty(partial_sums.shape)
    done = 0
    for first, count in pieces:
        workgroups = groups(count, block_rows)
        RMSNORM_BACKWARD.record(
            recorder,
            workgroups,
            label="rmsnorm_backward" if centers is None else "layer_norm_backward",
            constants={"WORKGROUP_SIZE": size, "LANES": size},
            template={"quads": columns % 4 == 0, "block_rows": block_rows},
            grad_output=row_span(grad_output, first, count, columns),
            input=row_span(input, first, count, columns),
            weight=weight,
            centers=row_span(centers, first, count),
            grad_input=row_span(grad_input, first, count, columns),
            partial_sums=row_span(partial_sums, done, workgroups, columns),
            bias_sums=row_span(bias_sums, done, workgroups, columns),
            rows=count,
            columns=columns,
            eps=eps,
            weight_offset=1.0 if weight_offset else 0.0,
        )
        done += workgroups
    return grad_input, partial_sums, bias_sums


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
    input, _, columns = as_rows("input", input, device)
    grad_output = as_floats("grad_output", grad_output, device, input.shape)
    weight = as_floats("weight", weight, device, (columns,))
    grad_input, partial_sums, _ = _record_backward(recorder, grad_output, input, weight, eps, rmsnorm_weight_offset)
    return RMSNormGrads(grad_input, record_column_sum(recorder, partial_sums))


def record_layer_norm_backward(
    recorder: CommandRecorder, grad_output: Tensor, input: Tensor, weight: Tensor | None, means: Tensor, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of LayerNorm, for the input, the weight and the bias. `means` are those of the input's rows."""
    grad_input, partial_sums, bias_sums = _record_backward(recorder, grad_output, input, weight, eps, centers=means)
    assert bias_sums is not None
    return grad_input, *record_two_column_sums(recorder, partial_sums, bias_sums)
