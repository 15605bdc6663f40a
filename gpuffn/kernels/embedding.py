"""Rows of a packed table."""

from itertools import pairwise

from gpuffn.kernels.operands import groups, row_chunks, row_span
from gpuffn.kernels.positions import Positions
from gpuffn.runtime.bindings import Read, Weights, Write
from gpuffn.runtime.kernel import builtin
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import Tensor
from gpuffn.runtime.weight import WeightBuffer

EMBEDDING = builtin(
    "embedding.wgsl",
    {"table": Weights(), "ids": Read("u32"), "positions": Read("u32", quads=True, optional=True), "output": Write()},
    {"tokens": "u32", "first_row": "u32", "scale": "f32"},
)


def record_embedding(
    recorder: CommandRecorder, table: WeightBuffer, ids: Tensor, scale: float = 1.0, by_slot: Positions | None = None
) -> Tensor:
    """table[ids] · scale. With `by_slot`, `ids` has one id a slot, and each token takes its own slot's."""
    tokens, columns = by_slot.tokens if by_slot else ids.size, table.shape[1]
    output = recorder.empty((tokens, columns))
    for first, count in row_chunks(recorder.device, tokens, columns):
        for start, stop in pairwise([*table.boundaries, table.shape[0]]):
            EMBEDDING.record(
                recorder,
                groups(count * groups(columns, 4), 64),
                cost=count * columns,
                table=table.rows(start, stop),
                ids=ids if by_slot else row_span(ids, first, count),
                positions=by_slot and row_span(by_slot.table, first, count, 4),
                output=row_span(output, first, count, columns),
                tokens=count,
                first_row=start,
                scale=scale,
            )
    return output
