"""Rows of a packed table."""

from itertools import pairwise

from gpuffn.kernels.operands import groups, row_chunks, row_span
from gpuffn.runtime.bindings import Read, Weights, Write
from gpuffn.runtime.kernel import builtin
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import Tensor
from gpuffn.runtime.weight import WeightBuffer

DRAWN = 1 << 31
EMBEDDING = builtin(
    "embedding.wgsl",
    {"table": Weights(), "ids": Read("u32"), "drawn": Read("u32", optional=True), "output": Write()},
    {"tokens": "u32", "first_row": "u32", "scale": "f32"},
)


def record_embedding(
    recorder: CommandRecorder, table: WeightBuffer, ids: Tensor, scale: float = 1.0, drawn: Tensor | None = None
) -> Tensor:
    """table[ids] · scale. With `drawn`, an id of `DRAWN + i` stands for `drawn[i]`."""
    tokens, columns = ids.size, table.shape[1]
    output = recorder.empty((tokens, columns))
    for first, count in row_chunks(recorder.device, tokens, columns):
        for start, stop in pairwise([*table.boundaries, table.shape[0]]):
            EMBEDDING.record(
                recorder,
                groups(count * groups(columns, 4), 64),
                cost=count * columns,
                table=table.rows(start, stop),
                ids=row_span(ids, first, count),
                drawn=drawn,
                output=row_span(output, first, count, columns),
                tokens=count,
                first_row=start,
                scale=scale,
            )
    return output
