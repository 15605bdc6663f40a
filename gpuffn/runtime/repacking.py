"""Repacking ggml's rows into planes on the GPU, so that the host only moves bytes."""

from collections import deque

import numpy as np

from gpuffn.checks import Array
from gpuffn.runtime import binding_layout
from gpuffn.runtime.binding_layout import BindingLayout
from gpuffn.runtime.commands import BYTE_COST, Dispatch
from gpuffn.runtime.completions import Milestone
from gpuffn.runtime.declaration import builtin_declaration
from gpuffn.runtime.packed_rows import PackedRows
from gpuffn.runtime.tensor import Tensor, zeros

REPACK_LAYOUTS = {"source": BindingLayout("tensor", "u32"), "packed": BindingLayout("tensor", "u32", writes=True)}
REPACK = builtin_declaration("runtime/repack.wgsl", REPACK_LAYOUTS, ["rows", "row_bytes", "row_words", "blocks"])
_WORKGROUP_SIZE = 256
_SLICES_IN_FLIGHT = 4  # the implementation holds a copy of each until the GPU has read it


class Repacker:
    """Slices pass through one staging tensor, since the queue runs each upload after the previous slice's dispatch."""

    def __init__(self) -> None:
        self._staging: Tensor | None = None
        self._in_flight: deque[Milestone] = deque()

    def upload(self, rows: Array, target: PackedRows) -> None:
        """`rows` is uint8 [rows, bytes a row]."""
        device = target.device
        data = rows.reshape(-1)
        if len(data) % 4:
            data = np.pad(data, (0, -len(data) % 4))
        if self._staging is None or self._staging.nbytes < len(data):
            self._staging = zeros(len(data) // 4, "u32", device=device)
        if len(self._in_flight) == _SLICES_IN_FLIGHT:
            device.wait(self._in_flight.popleft(), run_tasks=False)
        device.upload(self._staging.memory.storage, 0, data)
        device.queue.gather([_dispatch(self._staging, target)])
        self._in_flight.append(device.milestone())


def _dispatch(source: Tensor, target: PackedRows) -> Dispatch:
    """It is made with no recorder, since a weight is filled at once, also while an op is being recorded."""
    device = target.device
    format = target.format
    row_words = format.packed_row_bytes(target.columns) // 4
    words = target.rows * row_words
    packed = Tensor(target.memory, (words,), "u32", start=format.grid_bytes // 4 + target.first * row_words)
    source_range, source_start = binding_layout.tensor_range("source", source, 4)
    packed_range, packed_start = binding_layout.tensor_range("packed", packed, 4)

    program = REPACK.program(device, tuple(REPACK_LAYOUTS.values()), constants=None, template={"format": format})
    grid = REPACK.grid(device, -(-words // _WORKGROUP_SIZE))
    declared = [target.rows, format.row_bytes(target.columns), row_words, format.packed_blocks(target.columns)]
    return Dispatch(
        label=REPACK.name,
        pipeline=program.pipeline,
        layout=program.layout,
        ranges=(source_range, packed_range),
        params=program.packer.pack(*declared, source_start, packed_start, grid[0]),
        grid=grid,
        cost=BYTE_COST * (source_range.size + packed_range.size),
    )
