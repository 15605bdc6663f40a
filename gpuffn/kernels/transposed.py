"""input · weight, whose sum runs down the rows of a packed weight. It is the gradient of a product for its input."""

from collections.abc import Sequence
from itertools import pairwise

from gpuffn.formats.format import RUN
from gpuffn.kernels.families import family_of
from gpuffn.kernels.matmul import record_long_matmul
from gpuffn.kernels.operands import MAX_COLUMNS, chunks, groups, row_span
from gpuffn.kernels.schedules import can_shuffle
from gpuffn.runtime.bindings import Read, Weights, Write
from gpuffn.runtime.kernel import builtin
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import Tensor
from gpuffn.runtime.weight import PackedRows, Strided, WeightBuffer

UNPACK = builtin("unpack.wgsl", {"table": Weights(), "output": Write(quads=True)})
TRANSPOSED = builtin(
    "matmul/transposed.wgsl",
    {"input": Read(quads=True), "weight": Weights(), "output": Write(quads=True)},
    dict.fromkeys(["tokens", "token_stride"], "u32"),
)
_LABEL = "grad_input"
_MOST_WEIGHTS = 1 << 22  # at a time
_CACHED_ROWS = 1024  # a CPU's cache holds one run of this many
_GROUP_TOKENS, _GROUP_ROWS = 16, 8  # of shaders/matmul/transposed.wgsl


def _record_unpacked(recorder: CommandRecorder, input: Strided, weight: PackedRows, output: Tensor, adds: bool) -> None:
    (rows, columns), runs = (input.shape[1], output.shape[-1]), groups(output.shape[-1], RUN)
    values = recorder.empty(rows * runs * RUN)
    UNPACK.record(recorder, groups(rows * runs, 64), label="unpack", table=weight, output=values)
    record_long_matmul(recorder, input, Strided(values, (rows, columns), stride=runs * RUN).T, output, _LABEL, adds)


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


def record_transposed_matmul(recorder: CommandRecorder, input: Tensor, weights: Sequence[WeightBuffer]) -> Tensor:
    """The weights' rows lie one after another. A GPU unpacks a few at a time, and multiplies them as floats."""
    device, columns, matrix, done = recorder.device, weights[0].shape[1], Strided.of(input), 0
    output = recorder.empty((*input.shape[:-1], columns))
    in_place = not family_of(device).cooperative and can_shuffle(device) and not (columns % RUN or matrix.shape[1] % 4)
    step = max(1, min(_MOST_WEIGHTS, device.span_bytes // 4) // (groups(columns, RUN) * RUN))
    step = min(step, _CACHED_ROWS if in_place else MAX_COLUMNS)
    for weight in weights if input.size else ():
        for start, stop in pairwise([*weight.boundaries, weight.shape[0]]):
            for first, count in chunks(stop - start, step - step % RUN or step):
                record = _record_in_place if in_place and count % _GROUP_ROWS == 0 else _record_unpacked
                rows = weight.rows(start + first, start + first + count)
                record(recorder, matrix.columns(done, done + count), rows, output, done > 0)
                done += count
    return output
