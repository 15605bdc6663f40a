"""Rows of a packed table."""

from itertools import pairwise

from gpuffn.kernels.operands import groups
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
    for start, stop in pairwise([*table.boundaries, table.shape[0]]):
        EMBEDDING.record(
            recorder,
            groups(tokens * groups(columns, 4), 64),
            cost=tokens * columns,
            table=table.rows(start, stop),
            ids=ids,
            positions=by_slot and by_slot.table,
            output=output,
            tokens=tokens,
            first_row=start,
            scale=scale,
        )
    return output
