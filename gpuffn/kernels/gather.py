"""Rows by index, and the writing of rows by index."""

import functools
from collections.abc import Iterator

from gpuffn.kernels.operands import chunks, groups, row_chunks, row_span
from gpuffn.kernels.sort import record_top_k
from gpuffn.runtime.bindings import Read, Write
from gpuffn.runtime.elementwise import WGSL_TYPES
from gpuffn.runtime.kernel import Kernel, builtin
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import Tensor
from gpuffn.runtime.tracing import traced

NO_ROW = 2**32 - 1
_SUMMED_ROWS = 1 << 14  # by one invocation, well under the drivers' loop cap
_PARAMS = dict.fromkeys(["matrices", "rows", "columns", "first_row", "table_rows"], "u32")


@functools.cache
def scatter_kernel(source: str, output: str) -> Kernel:
    bindings = {
        "source": Read(source),
        "indices": Read("u32"),
        "order": Read("i32", optional=True),
        "output": Write(output),
    }
    return builtin("tensor/scatter.wgsl", bindings, _PARAMS | {"source_rows": "u32"})


@functools.cache
def gather_kernel(source: str, output: str) -> Kernel:
    return builtin(
        "tensor/gather.wgsl", {"source": Read(source), "indices": Read("u32"), "output": Write(output)}, _PARAMS
    )


def _batches(picked: Tensor, table: Tensor, matrices: int) -> Iterator[tuple[int, Tensor, Tensor]]:
    """The count and the two tensors of each batch of whole matrices. One that is too large for a dispatch comes alone."""
    if not picked.size:
        return
    picked_size = picked.size // matrices
    table_size = table.size // matrices
    for first, count in row_chunks(table.device, matrices, max(picked_size, table_size)):
        yield count, row_span(picked, first, count, picked_size), row_span(table, first, count, table_size)


def _rows(batch: Tensor, count: int, first: int, rows: int, columns: int) -> Tensor:
    """Some rows of a batch of one matrix. Several matrices are only batched where they fit whole."""
    return row_span(batch, first, rows, columns) if count == 1 else batch


@traced
def record_gather(
    recorder: CommandRecorder,
    source: Tensor,
    indices: Tensor,
    output: Tensor,
    add: bool = False,
    missing: str = "0",
    matrices: int = 1,
) -> Tensor:
    """Make, or add to, row i of `output` the row `indices[i]` of `source`. An index past the last gives `missing`, in WGSL.

    Both may be several `matrices`, which all take the same indices.
    """
    columns = output.size // max(1, matrices * indices.size)
    for batch, picked, table in _batches(output, source, matrices):
        for first, count in row_chunks(recorder.device, indices.size, columns):
            for first_row, table_rows in row_chunks(recorder.device, table.size // (batch * columns), columns):
                gather_kernel(source.dtype, output.dtype).record(
                    recorder,
                    groups(batch * count * columns, 256),
                    template={
                        "add": add,
                        "missing": None if add or first_row else f"{WGSL_TYPES[output.dtype]}({missing})",
                        "batched": batch > 1,
                    },
                    source=_rows(table, batch, first_row, table_rows, columns),
                    indices=row_span(indices, first, count),
                    output=_rows(picked, batch, first, count, columns),
                    matrices=batch,
                    rows=count,
                    columns=columns,
                    first_row=first_row,
                    table_rows=table_rows,
                )
    return output


@traced
def record_scatter(
    recorder: CommandRecorder,
    source: Tensor,
    indices: Tensor,
    output: Tensor,
    adds: bool,
    matrices: int = 1,
    are_distinct: bool = False,
) -> Tensor:
    """Add row i of `source` to row `indices[i]` of `output`, or put it there. Of several for one row, the last stays.

    Unless the indices are known to be distinct they are sorted, so the result is the same every time.
    Both tensors may be several `matrices`, which all take the same indices.
    """
    device = recorder.device
    columns = source.size // max(1, matrices * indices.size)
    for start, most in row_chunks(device, indices.size, columns) if source.size else ():
        for offset, count in chunks(most, most if are_distinct else _SUMMED_ROWS):
            own = indices.span(start + offset, 1, count)
            in_order, order = (own, None) if are_distinct else record_top_k(recorder, own, count)
            for batch, picked, table in _batches(source, output, matrices):
                for first_row, table_rows in row_chunks(device, table.size // (batch * columns), columns):
                    scatter_kernel(source.dtype, output.dtype).record(
                        recorder,
                        groups(batch * count * columns, 256),
                        template={"adds": adds, "batched": batch > 1},
                        source=picked.span((start + offset) * columns, ((batch - 1) * indices.size + count) * columns),
                        indices=in_order,
                        order=order,
                        output=_rows(table, batch, first_row, table_rows, columns),
                        matrices=batch,
                        rows=count,
                        source_rows=indices.size,
                        columns=columns,
                        first_row=first_row,
                        table_rows=table_rows,
                    )
    return output
