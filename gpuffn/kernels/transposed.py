"""input · weight, whose sum runs down the rows of a packed weight. It is the gradient of a product for its input."""

from collections.abc import Sequence
from itertools import pairwise

from gpuffn.formats.format import RUN
from gpuffn.kernels.families import family_of
from gpuffn.kernels.matmul import Epilogue, ending_settings, token_step
from gpuffn.kernels.matmul_kernels import Activations, Ending, record_dispatches, record_rounding
from gpuffn.kernels.operands import MAX_COLUMNS, chunks, groups, row_span
from gpuffn.kernels.problem import Problem, Schedule
from gpuffn.kernels.schedules import can_shuffle, choose_schedule
from gpuffn.runtime.bindings import Read, Weights, Write
from gpuffn.runtime.device import Device
from gpuffn.runtime.kernel import builtin
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import Tensor
from gpuffn.runtime.tracing import traced
from gpuffn.runtime.weight import PackedRows, Strided, WeightBuffer

TRANSPOSED = builtin(
    "matmul/transposed.wgsl",
    {"input": Read(quads=True), "weight": Weights(), "output": Write(quads=True)},
    dict.fromkeys(["tokens", "token_stride"], "u32"),
)
_LABEL = "grad_input"
_CACHED_ROWS = 1024  # a CPU's cache holds one run of this many
_GROUP_TOKENS, _GROUP_ROWS = 16, 8  # of shaders/matmul/transposed.wgsl


def _record_tiled(
    recorder: CommandRecorder, input: Strided, weight: PackedRows, output: Tensor, adds: bool, schedule: Schedule
) -> None:
    (tokens, rows), columns = input.shape, weight.columns
    template, params = ending_settings(Epilogue(accumulate=adds), None, columns)
    for first, count in chunks(tokens, token_step(input, columns, columns, rows * columns, schedule)):
        own = Activations(input.rows(first, first + count), None, False)
        own, factors = record_rounding(recorder, _LABEL, schedule, own, 0.0, None)
        ending = Ending(template, params, {"inv_rms": factors, "output": output.span(first * columns, count * columns)})
        record_dispatches(recorder, _LABEL, schedule, own, [weight], [columns], ending)


def _record_in_place(recorder: CommandRecorder, input: Strided, weight: PackedRows, output: Tensor, adds: bool) -> None:
    (tokens, rows), columns, device = input.shape, output.shape[-1], recorder.device
    affordable = max(1, device.work_budget // (rows * columns * _GROUP_TOKENS)) * _GROUP_TOKENS
    for first, count in chunks(tokens, min(affordable, input.boundaries.step, device.span_bytes // (4 * columns))):
        TRANSPOSED.record(
            recorder,
            columns // RUN * groups(count, _GROUP_TOKENS),
            label=_LABEL,
            cost=max(count, _GROUP_TOKENS) * rows * columns,
            template={"accumulate": adds},
            input=input.rows(first, first + count).tensor,
            weight=weight,
            output=row_span(output, first, count, columns),
            tokens=count,
            token_stride=input.strides[0],
        )


def transposed_schedule(device: Device, tokens: int, weight: WeightBuffer, precision: str) -> Schedule:
    rows, columns = weight.shape
    return choose_schedule(device, Problem(tokens, columns, rows, (weight.dtype,), False, precision, transposed=True))


@traced
def record_transposed_matmul(
    recorder: CommandRecorder, input: Tensor, weights: Sequence[WeightBuffer], precision: str = "exact"
) -> Tensor:
    """The weights' rows lie one after another."""
    device = recorder.device
    matrix = Strided.of(input)
    columns = weights[0].shape[1]
    output = recorder.empty((*input.shape[:-1], columns))
    is_whole = columns % RUN == 0 and matrix.shape[1] % 4 == 0
    done = 0
    for weight in weights if input.size else ():
        schedule = transposed_schedule(device, matrix.shape[0], weight, precision)
        in_place = is_whole and not family_of(device).cooperative and can_shuffle(device) and not schedule.matrix_units
        affordable = device.work_budget // (columns * schedule.group_tokens)
        step = _CACHED_ROWS if in_place else min(MAX_COLUMNS, affordable, device.span_bytes // 4)
        for start, stop in pairwise([*weight.boundaries, weight.shape[0]]):
            for first, count in chunks(stop - start, max(RUN, step - step % RUN)):
                operands = matrix.columns(done, done + count), weight.rows(start + first, start + first + count)
                if in_place and count % _GROUP_ROWS == 0 and done % 4 == 0:
                    _record_in_place(recorder, *operands, output, done > 0)
                else:
                    _record_tiled(recorder, *operands, output, done > 0, schedule)
                done += count
    return output
