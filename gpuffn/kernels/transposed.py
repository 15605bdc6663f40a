"""input · weight, whose sum runs down the rows of a packed weight. It is the gradient of a product for its input."""

from collections.abc import Sequence
from itertools import pairwise

from gpuffn.formats.format import RUN
from gpuffn.kernels.families import family_of
from gpuffn.kernels.matmul import Epilogue, ending_settings, token_step
from gpuffn.kernels.matmul_kernels import ROUTE_PARAMS, Activations, Ending, Routes, record_dispatches, record_rounding
from gpuffn.kernels.operands import MAX_COLUMNS, chunks, groups, row_span
from gpuffn.kernels.problem import Problem, Schedule
from gpuffn.kernels.schedules import can_shuffle, choose_schedule
from gpuffn.runtime.bindings import Binding, Read, Weights, Write
from gpuffn.runtime.device import Device
from gpuffn.runtime.kernel import builtin
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import Tensor
from gpuffn.runtime.tracing import traced
from gpuffn.runtime.weight import PackedRows, Strided, WeightBuffer

_BINDINGS: dict[str, Binding] = {
    "input": Read(quads=True),
    "weight": Weights(),
    "output": Write(quads=True),
    "routes": Read("u32", quads=True, optional=True),
}
_PARAMS = dict.fromkeys(["tokens", "token_stride"], "u32")
TRANSPOSED = builtin("matmul/transposed.wgsl", _BINDINGS, _PARAMS)
ROUTED_TRANSPOSED = builtin("matmul/transposed.wgsl", _BINDINGS, _PARAMS | ROUTE_PARAMS)
_LABEL = "grad_input"
_ROUTED_LABEL = "experts_grad_input"
_LONGEST_SUM = 1 << 16  # It keeps the loops of shaders/matmul/transposed.wgsl under the drivers' cap.
_CACHED_ROWS = 1024  # a CPU's cache holds one run of this many
_GROUP_TOKENS, _GROUP_ROWS = 16, 8  # of shaders/matmul/transposed.wgsl


def _prefers_in_place(device: Device, schedule: Schedule) -> bool:
    """Whether shaders/matmul/transposed.wgsl takes the place of `schedule`, where the sizes suit it."""
    return not family_of(device).cooperative and can_shuffle(device) and not schedule.matrix_units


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
        in_place = is_whole and _prefers_in_place(device, schedule)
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


def routed_tile_tokens(device: Device, schedule: Schedule) -> int:
    """The most tokens that a tile of `record_routed_transposed` may have."""
    return _GROUP_TOKENS if _prefers_in_place(device, schedule) else schedule.group_tokens


def _record_routed_in_place(
    recorder: CommandRecorder, input: Strided, weight: PackedRows, output: Tensor, adds: bool, routes: Routes
) -> None:
    tokens, rows = input.shape
    tile_work = _GROUP_TOKENS * rows * weight.columns
    for some in routes.within_budget(tile_work):
        ROUTED_TRANSPOSED.record(
            recorder,
            weight.columns // RUN * len(some.tiles),
            label=_ROUTED_LABEL,
            cost=tile_work * len(some.tiles),
            template={"accumulate": adds},
            input=input.tensor,
            weight=weight,
            output=output,
            tokens=tokens,
            token_stride=input.strides[0],
            **some.arguments,
        )


def record_routed_transposed(
    recorder: CommandRecorder,
    input: Strided,
    weight: PackedRows,
    output: Tensor,
    adds: bool,
    schedule: Schedule,
    routes: Routes,
) -> None:
    """Each tile's rows of the input, times the rows that its expert has in `weight`. Every operand fits a binding."""
    rows = input.shape[1]
    columns = weight.columns
    is_whole = input.in_quads and columns % RUN == 0 and rows % _GROUP_ROWS == 0
    if is_whole and rows <= _LONGEST_SUM and _prefers_in_place(recorder.device, schedule):
        _record_routed_in_place(recorder, input, weight, output, adds, routes)
        return
    activations = Activations(input, norm_weight=None, norm_offset=False)
    activations, factors = record_rounding(recorder, _ROUTED_LABEL, schedule, activations, 0.0, None)
    template, params = ending_settings(Epilogue(accumulate=adds), None, columns)
    ending = Ending(template, params, {"inv_rms": factors, "output": output})
    for some in routes.within_budget(schedule.group_tokens * rows * columns):
        record_dispatches(recorder, _ROUTED_LABEL, schedule, activations, [weight], [columns], ending, some)
