"""Repacking ggml's rows into planes on the GPU, so that the host only moves bytes."""

from collections import deque

import numpy as np

from gpuffn.checks import Array
from gpuffn.runtime.bindings import Read, Write
from gpuffn.runtime.completions import Milestone
from gpuffn.runtime.kernel import builtin
from gpuffn.runtime.op import submitted
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import Tensor, zeros
from gpuffn.runtime.weight import PackedRows

REPACK = builtin(
    "runtime/repack.wgsl",
    {"source": Read("u32"), "packed": Write("u32")},
    dict.fromkeys(["rows", "row_bytes", "row_words", "blocks"], "u32"),
)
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
        submitted(device, "repack", lambda recorder: self._record(recorder, target))
        self._in_flight.append(device.milestone())

    def _record(self, recorder: CommandRecorder, target: PackedRows) -> None:
        format = target.format
        row_words = format.packed_row_bytes(target.columns) // 4
        words = target.rows * row_words
        REPACK.record(
            recorder,
            -(-words // 256),
            template={"format": format},
            source=self._staging,
            packed=Tensor(target.memory, (words,), "u32", format.grid_bytes // 4 + target.first * row_words),
            rows=target.rows,
            row_bytes=format.row_bytes(target.columns),
            row_words=row_words,
            blocks=format.packed_blocks(target.columns),
        )
