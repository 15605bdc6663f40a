"""A parameter group's state on the device."""

from collections.abc import Iterator, Sequence

import numpy as np

from gpuffn.checks import Array
from gpuffn.kernels.optim.state import COLUMNS, SETTINGS, Piece
from gpuffn.kernels.optim.update import STATE_ARRAYS, state_shards
from gpuffn.runtime.device import Device
from gpuffn.runtime.tensor import Tensor, zeros


class State:
    """Reads and writes the shards by parameter. kernels/optim/state.py says what lies where."""

    def __init__(self, device: Device, rule: str, params: Sequence[Tensor]) -> None:
        self._arrays = STATE_ARRAYS[rule]
        self._shapes = [param.shape for param in params]
        self._shards = state_shards(device, rule, params)
        self._settings: list[float] = []
        self.tensors = [zeros(shard.size, "u32", device=device) for shard in self._shards]
        self._pieces: list[list[tuple[Piece, Tensor]]] = [[] for _ in params]
        for shard, tensor in zip(self._shards, self.tensors, strict=True):
            for piece in shard.pieces:
                self._pieces[piece.param].append((piece, tensor))

    def require_values(self) -> None:
        """Raise an error while a step is being recorded."""
        for tensor in self.tensors:
            tensor.require_values()

    def write_settings(self, settings: list[float]) -> None:
        """No step writes the settings, so unlike the rest they may change while one is being recorded."""
        if settings != self._settings:
            self._settings = []  # Ctrl-C may leave some shards with the old ones.
            data = np.array(settings, np.float32).view(np.uint8)
            for tensor in self.tensors:
                tensor.device.upload(tensor.memory.storage, 0, data)
            self._settings = settings

    def write_steps(self, steps: Array) -> None:
        for shard, tensor in zip(self._shards, self.tensors, strict=True):
            table = shard.table(steps)
            tensor.span(SETTINGS, *table.shape).write(table)

    def read_steps(self) -> Array:
        steps = np.zeros(len(self._shapes), np.uint32)
        for shard, tensor in zip(self._shards, self.tensors, strict=True):
            table = tensor.span(SETTINGS, shard.pieces[-1].tiles.stop, len(COLUMNS)).numpy()
            for piece in shard.pieces:
                steps[piece.param] = table[piece.tiles.start, COLUMNS.index("steps")]
        return steps

    def _views(self, param: int, array: int) -> Iterator[tuple[slice, Tensor]]:
        for piece, tensor in self._pieces[param]:
            view = Tensor(tensor.memory, (piece.size,), "f32", piece.places[array])
            yield slice(piece.first, piece.first + piece.size), view

    def write_arrays(self, param: int, arrays: Sequence[Array]) -> None:
        for index, values in enumerate(arrays):
            for part, view in self._views(param, index):
                view.write(values.reshape(-1)[part])

    def read_arrays(self, param: int) -> list[Array]:
        arrays = [np.empty(self._shapes[param], np.float32) for _ in range(self._arrays)]
        for index, values in enumerate(arrays):
            for part, view in self._views(param, index):
                values.reshape(-1)[part] = view.numpy()
        return arrays
