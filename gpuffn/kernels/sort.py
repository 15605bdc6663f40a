"""Stable sorts of rows of f32, i32 or u32, and their first few values. NaN counts as largest, and the zeros are equal.

Ever longer sorted runs are merged. A GPU makes the first runs in workgroup memory, by sorting or by selecting.
It gives very long rows to a radix sort, whose passes do not grow in number with the length.
"""

from typing import Any, NamedTuple

from gpuffn.kernels.families import family_of
from gpuffn.kernels.operands import chunks, groups, power_of_two, room_of, row_chunks, row_span
from gpuffn.kernels.scan import record_scan
from gpuffn.runtime.bindings import Read, Write
from gpuffn.runtime.elementwise import record_elementwise
from gpuffn.runtime.kernel import Kernel, builtin
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import Tensor
from gpuffn.runtime.tracing import traced

_WORKGROUP_SIZE = 256
_SORTED_ENTRIES = 2048  # as in the shader
_LEAST_SORTED = 8
SELECT_TEMPLATE = {"capacity": 2040}  # with the shader's other variables, the 16 KiB that every device has
_MOST_SELECTED = 127  # under half a workgroup, so that each round of selection shortens the row
_MOST_FOR_A_LANE = 64
_DIGIT_BITS = 8
# A radix sort costs as much as four or five merges, and it takes more dispatches.
_RADIX_LENGTH = 1 << 16
_RADIX_SIZE = 1 << 20
_BINDINGS = {
    "values": Read("u32"),
    "indices": Read("i32", optional=True),
    "sorted_values": Write("u32"),
    "sorted_indices": Write("i32"),
}
ORDER_PARAMS = ("is_float", "flipped_bits")
_PARAMS = dict.fromkeys(["rows", "length", "kept", "sorted_length", *ORDER_PARAMS], "u32")
MERGE = builtin("tensor/merge.wgsl", _BINDINGS, _PARAMS | {"run": "u32"})
SORT = builtin(
    "tensor/sort.wgsl",
    _BINDINGS | dict.fromkeys(["row_starts", "block_starts"], Read("u32", optional=True)),
    _PARAMS | dict.fromkeys(["block", "block_bits", "shift"], "u32"),
    checked=False,  # Whatever the keys are, a place stays within its block or its row.
)
DIGITS = builtin(
    "tensor/digits.wgsl",
    {"values": Read("u32"), "counts": Write("u32")},
    dict.fromkeys(["rows", "length", "shift", *ORDER_PARAMS], "u32"),
)
SELECT = builtin("tensor/select.wgsl", _BINDINGS, _PARAMS | {"block": "u32"})


class _Runs(NamedTuple):
    """Rows that are made of sorted runs."""

    values: Tensor
    indices: Tensor | None = None
    """Where each value was at the start. None says that it still is."""
    run: int = 1


def order_of(dtype: str, is_reversed: bool = False) -> dict[str, Any]:
    """The values of `ORDER_PARAMS`; see shaders/lib/order.wgsl."""
    sign = 0x80000000 if dtype == "i32" else 0
    return {"is_float": int(dtype == "f32"), "flipped_bits": sign ^ 0xFFFFFFFF if is_reversed else sign}


def bits_of(values: Tensor) -> Tensor:
    return Tensor(values.memory, values.shape, "u32", values.start)


def _record_pass(
    recorder: CommandRecorder, kernel: Kernel, runs: _Runs, block: int, k: int, descending: bool, **arguments: Any
) -> _Runs:
    """Each block of each row becomes one run, of its first k values."""
    rows, length = runs.values.shape
    if "block" in kernel.params:
        arguments["block"] = block
    dtype = runs.values.dtype
    kept = min(block, k)
    sorted_length = length // block * kept + min(length % block, kept)
    values = recorder.empty((rows, sorted_length), dtype)
    indices = recorder.empty((rows, sorted_length), "i32")
    for first, count in row_chunks(recorder.device, rows, length):
        blocks = count * groups(length, block)
        workgroups = {MERGE: groups(count * length, 64), SORT: groups(blocks * block, _SORTED_ENTRIES), SELECT: blocks}
        kernel.record(
            recorder,
            workgroups[kernel],
            values=row_span(bits_of(runs.values), first, count, length),
            indices=row_span(runs.indices, first, count, length),
            sorted_values=row_span(bits_of(values), first, count, sorted_length),
            sorted_indices=row_span(indices, first, count, sorted_length),
            rows=count,
            length=length,
            kept=kept,
            sorted_length=sorted_length,
            **order_of(dtype, is_reversed=not descending),
            **arguments,
        )
    return _Runs(values, indices, kept)


def _record_merge(recorder: CommandRecorder, runs: _Runs, k: int, descending: bool) -> _Runs:
    return _record_pass(recorder, MERGE, runs, 2 * runs.run, k, descending, run=runs.run)


def _record_longer_runs(recorder: CommandRecorder, runs: _Runs, k: int, descending: bool) -> _Runs:
    """One pass, of the kernel that gets furthest."""
    length = runs.values.shape[1]
    if not family_of(recorder.device).cooperative:
        return _record_merge(recorder, runs, k, descending)
    if k <= _MOST_SELECTED and length > _WORKGROUP_SIZE:
        block = _WORKGROUP_SIZE * min(_MOST_FOR_A_LANE, SELECT_TEMPLATE["capacity"] // k)
        return _record_pass(recorder, SELECT, runs, block, k, descending, template=SELECT_TEMPLATE)
    if runs.indices is None or length <= _SORTED_ENTRIES:
        block = min(_SORTED_ENTRIES, max(_LEAST_SORTED, power_of_two(length)))
        return _record_pass(recorder, SORT, runs, block, k, descending, block_bits=block.bit_length() - 1, shift=0)
    return _record_merge(recorder, runs, k, descending)


@traced
def record_top_k(recorder: CommandRecorder, values: Tensor, k: int, descending: bool = True) -> tuple[Tensor, Tensor]:
    """Of [rows, length], with a row that fits a dispatch: the first k values in order, and their indices."""
    runs = _Runs(values)
    while runs.indices is None or runs.values.shape[1] > runs.run:
        runs = _record_longer_runs(recorder, runs, k, descending)
    return runs.values, runs.indices


def _record_radix_sort(recorder: CommandRecorder, input: Tensor, descending: bool) -> tuple[Tensor, Tensor]:
    """Of rows that fit one dispatch together. Each pass orders them by one digit of the keys, from the lowest up."""
    rows, length = input.shape
    blocks = groups(length, _SORTED_ENTRIES)
    runs = _Runs(input)
    for shift in range(0, 32, _DIGIT_BITS):
        counts = recorder.empty((rows, 1 << _DIGIT_BITS, blocks), "u32")
        order = order_of(input.dtype, is_reversed=not descending)
        DIGITS.record(
            recorder,
            rows * blocks,
            values=bits_of(runs.values),
            counts=counts,
            rows=rows,
            length=length,
            shift=shift,
            **order,
        )
        runs = _record_pass(
            recorder,
            SORT,
            runs,
            _SORTED_ENTRIES,
            length,
            descending,
            block_bits=_SORTED_ENTRIES.bit_length() - 1,
            shift=shift,
            row_starts=record_scan(recorder, "sum", counts.span(0, rows, counts.size // rows, 1), is_exclusive=True),
            block_starts=record_scan(recorder, "sum", counts, is_exclusive=True),
        )
    assert runs.indices is not None
    return runs.values, runs.indices


def _record_long_sort(
    recorder: CommandRecorder, row: Tensor, values: Tensor, indices: Tensor, block: int, descending: bool
) -> None:
    """One row that is too long for a dispatch. Its blocks are sorted, and then neighbours are merged in alternate pairs.

    That is an odd-even transposition sort, which is stable, and needs as many rounds as there are blocks.
    """
    length = row.size
    for first, count in chunks(length, block):
        block_values, block_indices = record_top_k(recorder, row.span(first, 1, count), count, descending)
        recorder.move(block_values, values.span(first, 1, count))
        record_elementwise(recorder, "sort", "a + b", [block_indices, first], indices.span(first, 1, count))
    for sweep in range(groups(length, block)):
        for first in range(sweep % 2 * block, length - block, 2 * block):
            count = min(2 * block, length - first)
            pair = _Runs(values.span(first, 1, count), indices.span(first, 1, count), block)
            merged = _record_merge(recorder, pair, count, descending)
            assert merged.indices is not None
            recorder.move(merged.values, pair.values)
            recorder.move(merged.indices, indices.span(first, 1, count))


@traced
def record_sort(recorder: CommandRecorder, input: Tensor, descending: bool) -> tuple[Tensor, Tensor]:
    """Each row of [rows, length] in order, and the indices that put it so."""
    rows, length = input.shape
    room = room_of(recorder.device)
    if family_of(recorder.device).cooperative and length >= _RADIX_LENGTH and _RADIX_SIZE <= input.size <= room:
        return _record_radix_sort(recorder, input, descending)
    if input.size and length <= room:
        return record_top_k(recorder, input, length, descending)
    values = recorder.empty(input.shape, input.dtype)
    indices = recorder.empty(input.shape, "i32")
    for row in range(rows if length else 0):
        spans = [each.span(row * length, length) for each in (input, values, indices)]
        _record_long_sort(recorder, spans[0], spans[1], spans[2], room // 2, descending)
    return values, indices
