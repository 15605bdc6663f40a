"""The loop over time on the host, with dispatches for each step."""

from collections.abc import Iterator, Sequence
from typing import Any

from gpuffn.errors import ArgumentError
from gpuffn.kernels.families import family_of
from gpuffn.kernels.matmul import record_long_matmul, record_matmul
from gpuffn.kernels.operands import groups, power_of_two
from gpuffn.kernels.rnn.order import Step
from gpuffn.kernels.rnn.recurrence import Recurrence, cell_kernels
from gpuffn.runtime.bindings import Read, Weights
from gpuffn.runtime.device import Device
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import Tensor
from gpuffn.runtime.weight import Matrix, Strided

_TILE = 4  # sequences for a team
_LEAST_TILED_SEQUENCES = 32
_LEAST_TILED_WORK = 1 << 26  # multiply-adds in a step. Less does not repay the product's own dispatches.

STEP = cell_kernels("rnn/step.wgsl", {"w0": Weights(), "w1": Weights(optional=True)}, Step._fields)
AFTER_PRODUCT = cell_kernels("rnn/after_product.wgsl", {"products": Read()}, Step._fields)


def _visits(recurrence: Recurrence) -> Iterator[tuple[Step, dict[str, Any]]]:
    """Each step in turn, and the cell's arguments. The bound rows move only when they must, so bind groups are shared."""
    layout = recurrence.layout
    steps = layout.steps[recurrence.first_step :]
    window = range(0)
    arguments: dict[str, Any] = {}
    for step in reversed(steps) if recurrence.is_backward else steps:
        rows = recurrence.touched(step, step)
        if len(rows) > recurrence.room:
            most = recurrence.room // (3 if recurrence.is_backward else 2)
            raise ArgumentError(f"a batch must have at most {most} sequences to fit this device's bindings")
        if not rows:
            continue
        if rows[0] not in window or rows[-1] not in window:
            first = max(0, rows.stop - recurrence.room) if recurrence.is_backward else rows.start
            window = range(first, min(first + recurrence.room, layout.batch + layout.total))
            arguments = recurrence.arguments(window)
        yield step, arguments | step._asdict()


def _team_lanes(device: Device, workgroups: int, columns: int) -> int:
    """Enough to fill the GPU, if the rows are long enough to share. With one lane there would be `workgroups`."""
    wanted = min(groups(2 * family_of(device).busy_workgroups, max(1, workgroups)), groups(columns, 32))
    return min(64, max(16, power_of_two(wanted)))


def _record_fused_steps(recorder: CommandRecorder, recurrence: Recurrence, matrices: Sequence[Matrix]) -> None:
    """One dispatch a step has the product and the cell, of both directions."""
    rows, columns = matrices[0].shape
    if family_of(recorder.device).cooperative:
        size = 128
        units = 4 if rows == recurrence.size else 1
        teams = groups(recurrence.layout.batch, _TILE) * len(matrices) * groups(recurrence.size, units)
        lanes = _team_lanes(recorder.device, groups(teams, size), columns)
    else:
        size = 8
        lanes = 1
        units = 1
    template = recurrence.template | {"size": size, "lanes": lanes, "units": units, "aligned": columns % 4 == 0}
    unit_groups = groups(recurrence.size, size // lanes * units)
    weights: dict[str, Any] = {f"w{index}": matrix.rows(0, rows) for index, matrix in enumerate(matrices)}
    for step, arguments in _visits(recurrence):
        STEP[recurrence.is_backward].record(
            recorder,
            groups(step.sequences, _TILE) * len(matrices) * unit_groups,
            label=recurrence.label,
            template=template,
            cost=max(step.sequences, _TILE) * len(matrices) * rows * columns,
            **weights,
            **arguments,
        )


def _record_product(recorder: CommandRecorder, vectors: Strided, matrix: Matrix, output: Tensor) -> None:
    if isinstance(matrix, Strided):
        record_long_matmul(recorder, vectors, matrix, output, "recurrent_product")
    else:
        record_matmul(recorder, vectors, [matrix], output, label="recurrent_product")


def _record_product_steps(recorder: CommandRecorder, recurrence: Recurrence, matrices: Sequence[Matrix]) -> None:
    """Each step is the general matrix product for each direction, and then the cell."""
    rows, columns = matrices[0].shape
    vectors = Strided(recurrence.vectors, (len(recurrence.vectors), len(matrices) * columns))
    scratch = recorder.empty((len(matrices), recurrence.layout.batch, rows))
    for step, arguments in _visits(recurrence):
        first, count = (step.following, step.ongoing) if recurrence.is_backward else (step.previous, step.sequences)
        for direction, matrix in enumerate(matrices if count else ()):
            own = vectors.rows(first, first + count).columns(direction * columns, (direction + 1) * columns)
            _record_product(recorder, own, matrix, scratch.span(direction * step.sequences * rows, count, rows))
        AFTER_PRODUCT[recurrence.is_backward].record(
            recorder,
            groups(step.sequences * len(matrices) * recurrence.size, 64),
            label=recurrence.label,
            template=recurrence.template,
            cost=128 * step.sequences * len(matrices) * max(rows, columns),
            products=scratch.span(0, len(matrices), step.sequences, rows),
            **arguments,
        )


def _by_rows(recorder: CommandRecorder, matrix: Matrix) -> Matrix:
    """A GPU's lanes read along a row, so a transpose is worth copying once for all the steps."""
    if isinstance(matrix, Strided) and matrix.transposed and family_of(recorder.device).cooperative:
        return Strided.of(recorder.contiguous(matrix.tensor.restrided(matrix.shape, matrix.strides)))
    return matrix


def record_steps(recorder: CommandRecorder, recurrence: Recurrence) -> None:
    matrices = [_by_rows(recorder, matrix) for matrix in recurrence.matrices]
    rows, columns = matrices[0].shape
    layout = recurrence.layout
    sequences = layout.total // max(1, len(layout.steps) - 1)  # in the mean step
    is_large = sequences >= _LEAST_TILED_SEQUENCES and sequences * rows * columns >= _LEAST_TILED_WORK
    fits_a_submit = layout.batch * len(matrices) * rows * columns <= recorder.device.work_budget
    if not (recurrence.matrices_fit and fits_a_submit) or (is_large and family_of(recorder.device).cooperative):
        _record_product_steps(recorder, recurrence, matrices)
    else:
        _record_fused_steps(recorder, recurrence, matrices)
