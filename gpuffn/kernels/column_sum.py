"""Sums over all the leading axes, in a fixed order."""

from gpuffn.errors import ArgumentError
from gpuffn.kernels.operands import groups, row_chunks, row_span
from gpuffn.runtime.bindings import Read, Write
from gpuffn.runtime.kernel import builtin
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import Tensor

_BLOCK_ROWS = 64
COLUMN_SUM = builtin(
    "column_sum.wgsl",
    {"values": Read("float"), "output": Write()},
    {"rows": "u32", "columns": "u32", "block_rows": "u32"},
)


def record_column_sum(recorder: CommandRecorder, values: Tensor) -> Tensor:
    columns = values.shape[-1]
    pieces = list(row_chunks(recorder.device, values.size // columns, columns)) or [(0, 0)]
    blocks = [max(1, groups(count, _BLOCK_ROWS)) for _, count in pieces]
    if pieces[0][1] == 1 < len(pieces):
        raise ArgumentError(f"rows that are summed must fit a binding in pairs, got rows of {columns:,} values")
    sums, done = recorder.empty((sum(blocks), columns)), 0
    for (first, count), made in zip(pieces, blocks, strict=True):
        COLUMN_SUM.record(
            recorder,
            groups(made * columns, 64),
            values=row_span(values, first, count, columns),
            output=row_span(sums, done, made, columns),
            rows=count,
            columns=columns,
            block_rows=_BLOCK_ROWS,
        )
        done += made
    return sums.span(0, columns) if done == 1 else record_column_sum(recorder, sums)
