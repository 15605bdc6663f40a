"""Rows by index, and the writing of rows by index."""

import functools

from gpuffn.kernels.operands import chunks, groups, row_chunks, row_span
from gpuffn.kernels.sort import record_top_k
from gpuffn.runtime.bindings import Read, Write
from gpuffn.runtime.elementwise import WGSL_TYPES
from gpuffn.runtime.kernel import Kernel, builtin
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import Tensor

NO_ROW = 2**32 - 1
_SUMMED_ROWS = 1 << 14  # by one invocation, well under the drivers' loop cap
_PARAMS = dict.fromkeys(["rows", "columns", "first_row", "table_rows"], "u32")


@functools.cache
def scatter_kernel(source: str, output: str) -> Kernel:
    bindings = {"source": Read(source), "indices": Read("u32"), "order": Read("i32"), "output": Write(output)}
    return builtin("tensor/scatter.wgsl", bindings, _PARAMS)


@functools.cache
def gather_kernel(source: str, output: str) -> Kernel:
    return builtin(
        "tensor/gather.wgsl", {"source": Read(source), "indices": Read("u32"), "output": Write(output)}, _PARAMS
    )


def record_gather(
    recorder: CommandRecorder, source: Tensor, indices: Tensor, output: Tensor, add: bool = False, missing: str = "0"
) -> Tensor:
    """Make, or add to, row i of `output` the row `indices[i]` of `source`. An index past the last gives `missing`, in WGSL."""
    columns = output.size // max(1, indices.size)
    for first, count in row_chunks(recorder.device, indices.size, columns) if output.size else ():
        for first_row, table_rows in row_chunks(recorder.device, source.size // columns, columns):
            gather_kernel(source.dtype, output.dtype).record(
                recorder,
                groups(count * columns, 256),
                template={
                    "add": add,
                    "missing": None if add or first_row else f"{WGSL_TYPES[output.dtype]}({missing})",
                },
                source=row_span(source, first_row, table_rows, columns),
                indices=row_span(indices, first, count),
                output=row_span(output, first, count, columns),
                rows=count,
                columns=columns,
                first_row=first_row,
                table_rows=table_rows,
            )
    return output


def record_scatter(recorder: CommandRecorder, source: Tensor, indices: Tensor, output: Tensor, adds: bool) -> Tensor:
    """Add row i of `source` to row `indices[i]` of `output`, or put it there. Of several for one row, the last stays.

    The indices are sorted, so the result is the same every time.
    """
    device, columns = recorder.device, source.size // max(1, indices.size)
    for start, most in row_chunks(device, indices.size, columns) if source.size else ():
        for offset, count in chunks(most, _SUMMED_ROWS):
            in_order, order = record_top_k(recorder, indices.span(start + offset, 1, count), count)
            for first_row, table_rows in row_chunks(device, output.size // columns, columns):
                scatter_kernel(source.dtype, output.dtype).record(
                    recorder,
                    groups(count * columns, 256),
                    template={"adds": adds},
                    source=row_span(source, start + offset, count, columns),
                    indices=in_order,
                    order=order,
                    output=row_span(output, first_row, table_rows, columns),
                    rows=count,
                    columns=columns,
                    first_row=first_row,
                    table_rows=table_rows,
                )
    return output
