"""Running sums and products along the rows of a matrix, in a fixed order."""

import functools
from collections.abc import Iterator

from gpuffn.kernels.operands import chunks, groups, row_chunks, row_span
from gpuffn.runtime.bindings import Read, Write
from gpuffn.runtime.device import Device
from gpuffn.runtime.kernel import Kernel, builtin
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import Tensor

_BLOCK = 32  # An invocation takes one cache line of values.


@functools.cache
def scan_kernel(dtype: str) -> Kernel:
    bindings = {
        "input": Read(dtype),
        "carries": Read(dtype, optional=True),
        "output": Write(dtype, optional=True),
        "totals": Write(dtype, optional=True),
    }
    return builtin("tensor/scan.wgsl", bindings, dict.fromkeys(["rows", "length", "is_exclusive"], "u32"))


def _pieces(device: Device, rows: int, length: int) -> Iterator[tuple[int, int, int, int]]:
    """The first row, the rows, the first column and the columns of each piece: whole rows, or whole blocks of one."""
    room = min(device.span_bytes // 4, device.work_budget // 16)
    for first_row, row_count in row_chunks(device, rows, length):
        for first_column, columns in chunks(length, length if length <= room else room // _BLOCK * _BLOCK):
            yield first_row, row_count, first_column, columns


def _record_pass(
    recorder: CommandRecorder,
    kind: str,
    input: Tensor,
    *,
    carries: Tensor | None = None,
    output: Tensor | None = None,
    totals: Tensor | None = None,
    is_exclusive: bool = False,
) -> None:
    length = input.shape[1]
    for first_row, rows, first_column, columns in _pieces(recorder.device, *input.shape):
        first = first_row * length + first_column
        first_block = first_row * groups(length, _BLOCK) + first_column // _BLOCK
        blocks = rows * groups(columns, _BLOCK)
        scan_kernel(input.dtype).record(
            recorder,
            groups(blocks, 64),
            label=f"cumulative_{kind}",
            template={"kind": kind, "type": input.dtype, "block": _BLOCK},
            input=row_span(input, first, rows * columns),
            output=row_span(output, first, rows * columns),
            carries=row_span(carries, first_block, blocks),
            totals=row_span(totals, first_block, blocks),
            rows=rows,
            length=columns,
            is_exclusive=int(is_exclusive),
        )


def record_scan(recorder: CommandRecorder, kind: str, input: Tensor, is_exclusive: bool = False) -> Tensor:
    """The running "sum" or "prod" of [rows, length], in f32, i32 or u32. An exclusive one leaves out each value itself."""
    rows, length = input.shape
    output = recorder.empty(input.shape, input.dtype)
    if not input.size:
        return output
    carries = None
    if length > _BLOCK:
        totals = recorder.empty((rows, groups(length, _BLOCK)), input.dtype)
        _record_pass(recorder, kind, input, totals=totals)
        carries = record_scan(recorder, kind, totals, is_exclusive=True)
    _record_pass(recorder, kind, input, carries=carries, output=output, is_exclusive=is_exclusive)
    return output
