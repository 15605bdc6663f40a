"""Binary search in a sorted table of f32, i32 or u32."""

from gpuffn.kernels.operands import chunks, groups, row_chunks, row_span
from gpuffn.kernels.sort import ORDER_PARAMS, bits_of, order_of
from gpuffn.runtime.bindings import Read, Write
from gpuffn.runtime.kernel import builtin
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import Tensor

_QUERY_COST = 256  # A query makes up to 32 scattered loads.
SEARCH = builtin(
    "tensor/search.wgsl",
    {"table": Read("u32"), "queries": Read("u32", optional=True), "output": Write("i32")},
    dict.fromkeys(["count", "first", "length", "counts_equal", "adds", *ORDER_PARAMS], "u32"),
)


def record_search(
    recorder: CommandRecorder, table: Tensor, queries: Tensor | None, output: Tensor, counts_equal: bool
) -> Tensor:
    """Count the keys that are under each query, and with `counts_equal` those at it. None stands for 0, 1, 2 and so on."""
    device = recorder.device
    parts = list(row_chunks(device, table.size)) or [(0, 0)]
    for first, count in chunks(output.size, min(device.span_bytes // 4, device.work_budget // _QUERY_COST)):
        for first_key, length in parts:
            SEARCH.record(
                recorder,
                groups(count, 64),
                cost=_QUERY_COST * count,
                table=row_span(bits_of(table), first_key, length),
                queries=None if queries is None else row_span(bits_of(queries), first, count),
                output=row_span(output, first, count),
                count=count,
                first=first,
                length=length,
                counts_equal=int(counts_equal),
                adds=int(first_key > 0),
                **order_of(table.dtype),
            )
    return output
