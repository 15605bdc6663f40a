"""The one matrix product behind the fused FFN, linear layers and attention's projections."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from gpuffn.errors import ArgumentError
from gpuffn.kernels.dense import record_dense
from gpuffn.kernels.matmul_kernels import SLOTS, Activations, Ending, record_dispatches, record_rounding, rounded_words
from gpuffn.kernels.operands import MAX_COLUMNS, chunks, row_span
from gpuffn.kernels.problem import Problem, Schedule
from gpuffn.kernels.rmsnorm import record_rmsnorm_stats
from gpuffn.kernels.schedules import choose_schedule
from gpuffn.kernels.stages import Stage, current_stage
from gpuffn.kernels.staging import Segment, staged_segments
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import Tensor
from gpuffn.runtime.tracing import traced
from gpuffn.runtime.weight import Matrix, Strided


@dataclass(frozen=True)
class Norm:
    """An RMSNorm folded into the product. With no `inv_rms` the product works it out, from `eps`."""

    weight: Tensor
    eps: float = 0.0
    offset: bool = False
    inv_rms: Tensor | None = None


@dataclass(frozen=True)
class Epilogue:
    """What happens to a sum, in this order."""

    bias: Tensor | None = None
    """One row, or one for each token or each expert. If gated, a column has the gate's and then the up one's."""
    activation: str | None = None
    """A function of shaders/lib/activations.wgsl. "clamped_swiglu" takes both sums, `alpha` and `limit`, and ends it."""
    gated: bool = False
    """Multiply by the second weight's sum: the two are a gate and an up projection."""
    multiplier: Strided | None = None
    alpha: float = 1.0
    limit: float | None = None
    soft_limit: bool = False
    """Approach the limit by tanh, and do not clamp."""
    residual: Tensor | None = None
    accumulate: bool = False
    """Add what the output already holds."""


def require_columns(name: str, weight: Matrix | Tensor, input: Tensor) -> None:
    if weight.shape[1] != input.shape[-1]:
        raise ArgumentError(
            f"{name} must have shape [out, {input.shape[-1]}] for an input of shape {input.shape}, got {weight.shape}"
        )


def problem_of(tokens: int, weights: Sequence[Matrix], gated: bool, precision: str = "exact") -> Problem:
    rows = weights[0].shape[0] if gated else sum(weight.shape[0] for weight in weights)
    dtypes = tuple(weight.dtype for weight in weights)
    return Problem(tokens, rows, weights[0].shape[1], dtypes, gated, precision, current_stage())


def segments(weights: Sequence[Matrix], gated: bool, slots: int = len(SLOTS)) -> Iterator[Segment]:
    """For each dispatch, in the order of the output's columns: the rows that it binds, and the columns of each."""
    if gated:
        cuts = sorted({*weights[0].boundaries, *weights[1].boundaries, weights[0].shape[0]})
        for start, stop in pairwise(cuts):
            yield [weight.rows(start, stop) for weight in weights], [stop - start]
        return
    pieces = [(weight, *ends) for weight in weights for ends in pairwise([*weight.boundaries, weight.shape[0]])]
    together = slots if len(pieces) == len(weights) else 1
    for first, count in chunks(len(pieces), together):
        group = pieces[first : first + count]
        yield [weight.rows(start, stop) for weight, start, stop in group], [stop - start for _, start, stop in group]


def ending_settings(epilogue: Epilogue, norm: Norm | None, stride: int) -> tuple[dict[str, Any], dict[str, Any]]:
    """The template's variables and the parameters of an `Ending`, for an output whose rows are `stride` apart."""
    template = {name: getattr(epilogue, name) for name in ("activation", "gated", "soft_limit", "accumulate")}
    return template, {
        "output_stride": stride,
        "multiplier_stride": epilogue.multiplier.strides[0] if epilogue.multiplier else 0,
        "bias_stride": stride if epilogue.bias is not None and epilogue.bias.ndim > 1 else 0,
        "alpha": epilogue.alpha,
        "limit": epilogue.limit or 0.0,
        "eps": norm.eps if norm else 0.0,
    }


def token_step(input: Strided, stride: int, width: int, work: int, schedule: Schedule) -> int:
    """The most tokens whose inputs and outputs fit their bindings, and whose work fits a submit."""
    device = input.tensor.device
    step = min(input.boundaries.step, (device.span_bytes // 4 - width) // stride + 1)
    step = min(step, device.span_bytes // 4 // max(1, rounded_words(schedule, input.shape[1])))
    step = min(step, max(schedule.group_tokens, device.work_budget // work))
    return max(1, step if step < schedule.group_tokens else step - step % schedule.group_tokens)


def prefers_dense(problem: Problem, schedule: Schedule) -> bool:
    """Whether dense.py has a better schedule for plain weights than this one, which is made for packed ones."""
    return not problem.gated and schedule.shader in ("vector", "tiled") and problem.stage is not Stage.PROMPT


def _dense_views(input: Strided, weight: Strided) -> tuple[Tensor, Tensor]:
    shape = 1, 1, 1, input.shape[0], *weight.shape
    left = input.tensor.restrided(shape, (0, 0, 0, input.strides[0], 0, input.strides[1]))
    return left, weight.tensor.restrided(shape, (0, 0, 0, 0, *weight.strides))


@traced
def record_matmul(
    recorder: CommandRecorder,
    input: Tensor | Strided,
    weights: Sequence[Matrix],
    output: Tensor,
    *,
    label: str,
    norm: Norm | None = None,
    epilogue: Epilogue = Epilogue(),
    variant: str | None = None,
    constants: Mapping[str, int] | None = None,
    schedule: Schedule | None = None,
    precision: str = "exact",
) -> Tensor:
    """output = epilogue(norm(input) · weightsᵀ). Unless gated, the weights' outputs lie side by side.

    Shapes are the caller's to check. It is cut up where an operand is over the binding limit, or the work over a
    submit's budget.
    """
    columns, stride, gated = weights[0].shape[1], output.shape[-1], epilogue.gated
    matrix = input if isinstance(input, Strided) else Strided(input, (input.size // columns, columns))
    tokens = matrix.shape[0]
    problem = problem_of(tokens, weights, gated, precision)
    is_free = schedule is None and variant is None and constants is None
    schedule = schedule or choose_schedule(recorder.device, problem, variant, constants)
    is_plain = all(isinstance(weight, Strided) for weight in weights)
    is_dense = is_free and is_plain and norm is None and prefers_dense(problem, schedule)
    inv_rms = norm.inv_rms if norm else None
    if norm and inv_rms is None and not schedule.sums_squares:
        inv_rms = record_rmsnorm_stats(recorder, matrix.tensor, eps=norm.eps).inv_rms

    multiplier = epilogue.multiplier
    template, params = ending_settings(epilogue, norm, stride)
    spacing, bias_stride, sums = params["multiplier_stride"], params["bias_stride"], 1 + gated
    norm_weight, norm_offset = (norm.weight, norm.offset) if norm else (None, False)
    column = 0
    prepared = None
    each_segment = segments(weights, gated, 1 if is_dense else len(SLOTS))
    if tokens > schedule.group_tokens:  # Each tile of tokens reads all the weights.
        each_segment = staged_segments(recorder, each_segment)
    for parts, widths in each_segment:
        width = sum(widths)
        work = sums * width * columns
        for token, count in chunks(
            tokens, token_step(matrix, max(stride, spacing, sums * bias_stride), sums * width, work, schedule)
        ):
            if prepared != (token, count):  # the parts of a large weight share one rounding
                prepared = token, count
                rows = Activations(matrix.rows(token, token + count), norm_weight, norm_offset)
                own_rms = row_span(inv_rms, token, count)
                rows, factors = record_rounding(recorder, label, schedule, rows, params["eps"], own_rms)
            window = token * stride + column, (count - 1) * stride + width
            tensors = {
                "inv_rms": factors,
                "bias": row_span(epilogue.bias, token * bias_stride + column, (count - 1) * bias_stride + width, sums),
                "multiplier": multiplier
                and multiplier.tensor.span(token * spacing + column, (count - 1) * spacing + width),
                "residual": None if epilogue.residual is None else epilogue.residual.span(*window),
                "output": output.span(*window),
            }
            ending = Ending(template, params, tensors)
            if is_dense and isinstance(parts[0], Strided):
                record_dense(recorder, label, *_dense_views(rows.rows, parts[0]), ending)
            else:
                record_dispatches(recorder, label, schedule, rows, parts, widths, ending)
        column += width
    return output


def record_long_matmul(
    recorder: CommandRecorder,
    left: Strided,
    right: Strided,
    output: Tensor,
    label: str,
    accumulate: bool = False,
    alpha: float = 1.0,
) -> Tensor:
    """output = alpha · left · rightᵀ, or that added to it, for gradients: their sums run over a batch, of any length."""
    device, length = recorder.device, left.shape[1]
    if not length and not accumulate:
        recorder.write(output, np.zeros(output.shape, np.float32))
    # A transposed operand spans all of its tensor's rows, so the sum is cut until those fit.
    step = max(1, min(MAX_COLUMNS, device.span_bytes // 4 // max(left.strides[1], right.strides[1])))
    for first, count in chunks(length, step) if output.size else ():
        factors = left.columns(first, first + count), [right.columns(first, first + count)]
        record_matmul(
            recorder, *factors, output, label=label, epilogue=Epilogue(alpha=alpha, accumulate=accumulate or first > 0)
        )
    return output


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
