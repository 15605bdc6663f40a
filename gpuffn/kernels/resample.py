"""Pooling and interpolation along one axis, from a table of the rows that each result takes."""

from typing import Any, NamedTuple

import numpy as np

from gpuffn.checks import Array
from gpuffn.kernels.operands import chunks, groups
from gpuffn.runtime.bindings import Read, Write
from gpuffn.runtime.kernel import builtin
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.strides import Box, boxes, covering, within
from gpuffn.runtime.tensor import Tensor, tensor

_MOST_TAPS = 1 << 14  # for one invocation, well under the drivers' loop cap
_TAP_COST = 32  # in multiply-adds
_BINDINGS = {"source": Read(), "table": Read("u32"), "output": Write()}
_PARAMS = dict.fromkeys(
    [
        *("outer", "rows", "inner", "taps", "first_row", "first_source_row", "source_length", "continues"),
        *("source_outer", "source_rows", "output_outer", "output_rows", "table_rows"),
    ],
    "u32",
)
KERNELS = {
    "sum": builtin("tensor/resample.wgsl", _BINDINGS, _PARAMS),
    "max": builtin("tensor/resample.wgsl", _BINDINGS | {"winners": Write("u32", optional=True)}, _PARAMS),
    "unpool": builtin("tensor/resample.wgsl", _BINDINGS | {"winners": Read("u32")}, _PARAMS),
}


class Taps(NamedTuple):
    """For each result, the rows of the source that it takes and their weights. Both are [results, taps]."""

    rows: Array
    """One that lies outside the source is passed over."""
    weights: Array

    def transposed(self, length: int) -> "Taps":
        """For each of the source's `length` rows, the results that take it. A gradient flows along these."""
        results, taps = np.nonzero((self.rows >= 0) & (self.rows < length))
        order = np.argsort(self.rows[results, taps], kind="stable")
        results = results[order]
        taps = taps[order]
        sources = self.rows[results, taps]
        places = np.arange(len(sources)) - np.searchsorted(sources, sources)
        shape = (length, places.max(initial=0) + 1)
        flipped = Taps(np.full(shape, -1), np.zeros(shape))
        flipped.rows[sources, places] = results
        flipped.weights[sources, places] = self.weights[results, taps]
        return flipped


def _bound(view: Tensor, box: Box) -> Tensor:
    return covering(within(view, box))[0]


def record_resample(
    recorder: CommandRecorder, kind: str, source: Tensor, taps: Taps, output: Tensor, winners: Tensor | None = None
) -> None:
    """From [outer, length, inner] to [outer, results, inner], both contiguous. The shader describes each `kind`."""
    if not output.size:
        return
    device = recorder.device
    words = [taps.rows.astype(np.uint32), taps.weights.astype(np.float32).view(np.uint32)]
    table = tensor(np.stack(words, -1), device=device)
    results, tap_count, _ = table.shape
    for source_box in boxes([source], source.size):
        outer_range, (first_source_row, source_length), inner_range = source_box
        for first_tap, count in chunks(tap_count, min(_MOST_TAPS, device.span_bytes // 16)):
            # Twice the table's true reach leaves room for the taps of its last row.
            table_reach = table.restrided(output.shape, (0, 2 * table.strides[0], 0))
            most = max(1, device.work_budget // (_TAP_COST * count))
            for box in boxes([output, table_reach], most, (outer_range, (0, results), inner_range)):
                (_, outer), (first_row, rows), (_, inner) = box
                read = (box[0], source_box[1], box[2])
                optional: dict[str, Any] = {}
                if winners is not None:
                    optional["winners"] = _bound(winners, box if kind == "max" else read)
                KERNELS[kind].record(
                    recorder,
                    groups(outer * rows * inner, 256),
                    label=f"resample_{kind}",
                    template={"kind": kind},
                    cost=_TAP_COST * count * outer * rows * inner,
                    source=_bound(source, read),
                    table=_bound(table, (box[1], (first_tap, count), (0, 2))),
                    output=_bound(output, box),
                    outer=outer,
                    rows=rows,
                    inner=inner,
                    taps=count,
                    first_row=first_row,
                    first_source_row=first_source_row,
                    source_length=source_length,
                    continues=int(first_source_row > 0 or first_tap > 0),
                    source_outer=source.strides[0],
                    source_rows=source.strides[1],
                    output_outer=output.strides[0],
                    output_rows=output.strides[1],
                    table_rows=table.strides[0],
                    **optional,
                )
