"""The largest keys of each row, in order, by merging ever longer sorted runs."""

from gpuffn.kernels.operands import chunks, groups, row_chunks, row_span
from gpuffn.runtime.bindings import Read, Write
from gpuffn.runtime.elementwise import record_elementwise
from gpuffn.runtime.kernel import builtin
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import Tensor

MERGE = builtin(
    "tensor/merge.wgsl",
    {
        "keys": Read("u32"),
        "indices": Read("i32", optional=True),
        "merged_keys": Write("u32"),
        "merged_indices": Write("i32"),
    },
    dict.fromkeys(["rows", "length", "run", "merged_length", "merged_run"], "u32"),
)


def record_top_k(recorder: CommandRecorder, keys: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Of u32 [rows, length]: the k largest and their indices. Of equal keys the earlier comes first."""
    (rows, length), run, indices = keys.shape, 1, None
    while indices is None or length > run:
        merged_run, (pairs, rest) = min(2 * run, k), divmod(length, 2 * run)
        merged_length = pairs * merged_run + min(rest, merged_run)
        merged = recorder.empty((rows, merged_length), "u32"), recorder.empty((rows, merged_length), "i32")
        for first, count in row_chunks(recorder.device, rows, length):
            MERGE.record(
                recorder,
                groups(count * length, 64),
                keys=row_span(keys, first, count, length),
                indices=row_span(indices, first, count, length),
                merged_keys=row_span(merged[0], first, count, merged_length),
                merged_indices=row_span(merged[1], first, count, merged_length),
                rows=count,
                length=length,
                run=run,
                merged_length=merged_length,
                merged_run=merged_run,
            )
        (keys, indices), length, run = merged, merged_length, merged_run
    return keys, indices


def _record_long_sort(recorder: CommandRecorder, keys: Tensor, output: Tensor, block: int) -> None:
    """One row that is too long for a dispatch. Its blocks are sorted, and then neighbours are merged in alternate pairs.

    That is an odd-even transposition sort, which is stable, and needs as many rounds as there are blocks.
    """
    length = keys.size
    in_order = recorder.empty(length, "u32")
    for first, count in chunks(length, block):
        block_keys, indices = record_top_k(recorder, keys.span(first, 1, count), count)
        recorder.move(block_keys, in_order.span(first, 1, count))
        record_elementwise(recorder, "sort", "a + b", [indices, first], output.span(first, 1, count))
    for sweep in range(groups(length, block)):
        for first in range(sweep % 2 * block, length - block, 2 * block):
            count = min(2 * block, length - first)
            merged_keys = recorder.empty(count, "u32")
            merged_indices = recorder.empty(count, "i32")
            MERGE.record(
                recorder,
                groups(count, 64),
                keys=in_order.span(first, count),
                indices=output.span(first, count),
                merged_keys=merged_keys,
                merged_indices=merged_indices,
                rows=1,
                length=count,
                run=block,
                merged_length=count,
                merged_run=count,
            )
            recorder.move(merged_keys, in_order.span(first, count))
            recorder.move(merged_indices, output.span(first, count))


def record_argsort(recorder: CommandRecorder, keys: Tensor) -> Tensor:
    """The indices of each row of u32 [rows, length], from the largest key down. Of equal keys the earlier comes first."""
    rows, length = keys.shape
    room = min(recorder.device.span_bytes // 4, recorder.device.work_budget // 16)
    if keys.size and length <= room:
        return record_top_k(recorder, keys, length)[1]
    output = recorder.empty(keys.shape, "i32")
    for row in range(rows if length else 0):
        _record_long_sort(recorder, keys.span(row * length, length), output.span(row * length, length), room // 2)
    return output
