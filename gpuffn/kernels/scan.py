"""Running sums and products along the middle axis of [outer, length, inner], in a fixed order."""

import functools
from collections.abc import Iterator

from gpuffn.kernels.operands import chunks, room_of, row_chunks, row_span
from gpuffn.kernels.teams import TEAM_PARAMS, Teams, teams_for
from gpuffn.runtime.bindings import Read, Write
from gpuffn.runtime.device import Device
from gpuffn.runtime.kernel import Kernel, builtin
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import Tensor
from gpuffn.runtime.tracing import traced

_SOLO_BLOCK = 32  # An invocation takes one cache line of values.


@functools.cache
def scan_kernel(dtype: str) -> Kernel:
    bindings = {
        "input": Read(dtype),
        "carries": Read(dtype, optional=True),
        "output": Write(dtype, optional=True),
        "totals": Write(dtype, optional=True),
    }
    return builtin("tensor/scan.wgsl", bindings, dict.fromkeys([*TEAM_PARAMS, "is_exclusive", "is_reversed"], "u32"))


def _pieces(device: Device, block: int, outer: int, length: int, inner: int) -> Iterator[tuple[int, int, int, int]]:
    """The first and the count of each piece's matrices, and of its rows: whole matrices, or whole blocks of one column."""
    room = room_of(device)
    for first_matrix, matrices in row_chunks(device, outer, length * inner):
        for first_row, rows in chunks(length, length if length <= room else room // block * block):
            yield first_matrix, matrices, first_row, rows


def _record_pass(
    recorder: CommandRecorder,
    kind: str,
    teams: Teams,
    input: Tensor,
    is_reversed: bool,
    *,
    carries: Tensor | None = None,
    output: Tensor | None = None,
    totals: Tensor | None = None,
    is_exclusive: bool = False,
) -> None:
    _, length, inner = input.shape
    for first_matrix, matrices, first_row, rows in _pieces(recorder.device, teams.block, *input.shape):
        first = (first_matrix * length + (length - first_row - rows if is_reversed else first_row)) * inner
        first_block = (first_matrix * teams.blocks(length) + first_row // teams.block) * inner
        workgroups, geometry = teams.launch(matrices, rows, inner)
        scan_kernel(input.dtype).record(
            recorder,
            workgroups,
            label=f"cumulative_{kind}",
            template={"kind": kind, "type": input.dtype} | teams.template,
            input=row_span(input, first, matrices * rows * inner),
            output=row_span(output, first, matrices * rows * inner),
            carries=row_span(carries, first_block, geometry["count"]),
            totals=row_span(totals, first_block, geometry["count"]),
            is_exclusive=int(is_exclusive),
            is_reversed=int(is_reversed),
            **geometry,
        )


@traced
def record_scan(
    recorder: CommandRecorder, kind: str, input: Tensor, is_exclusive: bool = False, is_reversed: bool = False
) -> Tensor:
    """The running "sum" or "prod", in f32, i32 or u32. An exclusive one leaves out each value itself.

    A reversed one runs from the last row to the first.
    """
    outer, length, inner = input.shape
    if not input.size:
        return recorder.empty(input.shape, input.dtype)
    if inner > 1 and length * inner > room_of(recorder.device):  # No binding reaches across such columns.
        columns = recorder.contiguous(input.restrided((outer, inner, length), (length * inner, 1, inner)))
        scanned = record_scan(recorder, kind, columns.span(0, outer * inner, length, 1), is_exclusive, is_reversed)
        return recorder.contiguous(scanned.restrided(input.shape, (length * inner, 1, length)))
    teams = teams_for(recorder.device, kind, outer, length, inner, _SOLO_BLOCK)
    carries = None
    if length > teams.block:
        totals = recorder.empty((outer, teams.blocks(length), inner), input.dtype)
        _record_pass(recorder, kind, teams, input, is_reversed, totals=totals)
        carries = record_scan(recorder, kind, totals, is_exclusive=True)
    output = recorder.empty(input.shape, input.dtype)
    _record_pass(recorder, kind, teams, input, is_reversed, carries=carries, output=output, is_exclusive=is_exclusive)
    return output
