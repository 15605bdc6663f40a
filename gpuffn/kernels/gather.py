"""Rows by index."""

from gpuffn.kernels.operands import groups, row_chunks, row_span
from gpuffn.runtime.bindings import Read, Write
from gpuffn.runtime.kernel import builtin
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import Tensor

NO_ROW = 2**32 - 1
GATHER = builtin(
    "gather.wgsl",
    {"source": Read("float"), "indices": Read("u32"), "output": Write()},
    dict.fromkeys(["rows", "columns", "first_row", "source_rows"], "u32"),
)


def record_gather(
    recorder: CommandRecorder, source: Tensor, indices: Tensor, output: Tensor, add: bool = False
) -> Tensor:
    """Make, or add to, row i of `output` the row `indices[i]` of `source`; `NO_ROW` gives zeros."""
    columns = output.size // max(1, indices.size)
    for first, count in row_chunks(recorder.device, indices.size, max(1, columns)):
        for source_first, source_count in row_chunks(recorder.device, source.size // columns, columns):
            GATHER.record(
                recorder,
                groups(count * columns, 256),
                template={"add": add or source_first > 0},
                source=row_span(source, source_first, source_count, columns),
                indices=row_span(indices, first, count),
                output=row_span(output, first, count, columns),
                rows=count,
                columns=columns,
                first_row=source_first,
                source_rows=source_count,
            )
    return output
