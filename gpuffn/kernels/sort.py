"""The largest keys of each row, in order, by merging ever longer sorted runs."""

from gpuffn.kernels.operands import groups, row_chunks, row_span
from gpuffn.runtime.bindings import Read, Write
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
