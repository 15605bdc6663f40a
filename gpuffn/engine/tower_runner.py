"""Runs a vision tower on the device, and hands its embeddings to the steps that need them."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpuffn.checks import Array
from gpuffn.engine.graphs import Graphs
from gpuffn.engine.images import TileSpan
from gpuffn.engine.profile import Profiler
from gpuffn.engine.request import Request
from gpuffn.engine.step import Chunk
from gpuffn.errors import ArgumentError, OutOfMemoryError
from gpuffn.kernels.stages import Stage, in_stage
from gpuffn.models.vision import Tile, Tower
from gpuffn.ops.common import recorder
from gpuffn.runtime.device import Device
from gpuffn.runtime.graph import Graph
from gpuffn.runtime.memory import Pool
from gpuffn.runtime.tensor import Tensor, zeros

REMEMBERED_BYTES = 256 << 20
"""The embeddings of the latest tiles are kept in this much of the host's memory."""
_KEPT_PIXELS = 1 << 20  # The memory for a larger tile is given back after each use.


class TowerPass(NamedTuple):
    """A recording of the tower, for tiles of one size."""

    tile: Tile
    graphs: Graphs
    """It has a pool of its own, since the model's steps never give theirs back."""
    graph: Graph
    pixels: Tensor
    embeddings: Tensor


def record_tower(tower: Tower, tile: Tile, device: Device, profiler: Profiler | None = None) -> TowerPass:
    pixels = zeros((tile.height, tile.width, 3), device=device)
    embeddings = zeros((tile.tokens, tower.output_size), device=device)

    def record() -> None:
        # A tower's activations have outliers, so they are never rounded to bytes.
        recorder().copy(in_stage(Stage.ANSWER, lambda: tower(pixels)), embeddings)

    graphs = Graphs(device, (), profiler or Profiler())
    graphs.pool = Pool(device)  # It serves one shape, so a small result need not take a large buffer.
    graph, _ = graphs.get(tile, record)
    return TowerPass(tile, graphs, graph, pixels, embeddings)


class TowerRunner:
    def __init__(self, tower: Tower, steps: Graphs, step_tokens: int) -> None:
        """`steps` has the model's recordings. In a profile, the tower's time counts among theirs."""
        self._tower = tower
        self._steps = steps
        self._device = steps.device
        self._step_tokens = step_tokens
        self._pass: TowerPass | None = None
        self._rows: Tensor | None = None
        self._remembered: OrderedDict[tuple[bytes, int], Array] = OrderedDict()

    def rows(self, tokens: int) -> Tensor:
        """Return where a step finds the embedding of each of its tokens that belongs to an image."""
        if self._rows is None:
            self._rows = zeros((self._step_tokens, self._tower.output_size), device=self._device)
        return self._rows.span(0, tokens, self._tower.output_size)

    def write_rows(self, chunks: Sequence[Chunk]) -> list[Request]:
        """Fill `rows` for a step. A request whose image fails is ended alone, and returned."""
        rows = np.zeros((sum(len(chunk.tokens) for chunk in chunks), self._tower.output_size), np.float32)
        failed = []
        first_row = 0
        for chunk in chunks:
            try:
                self._fill(rows[first_row:], chunk)
            except (ArgumentError, OutOfMemoryError) as error:
                chunk.request.cancel(error)
                failed.append(chunk.request)
            first_row += len(chunk.tokens)
        self.rows(len(rows)).write(rows)
        return failed

    def _fill(self, rows: Array, chunk: Chunk) -> None:
        for span in chunk.tile_spans:
            embeddings = span.embeddings
            if embeddings is None:
                embeddings = self._embeddings(span, chunk.request.cache_scope)
            first = max(span.start, chunk.start)
            stop = min(span.stop, chunk.end)
            rows[first - chunk.start : stop - chunk.start] = embeddings[first - span.start : stop - span.start]
            span.embeddings = embeddings if stop < span.stop else None

    def _embeddings(self, span: TileSpan, salt: bytes) -> Array:
        """The salt is part of the key, or the time that is saved would tell one user what another has sent."""
        key = salt, span.identity
        if key in self._remembered:
            self._remembered.move_to_end(key)
            return self._remembered[key]
        embeddings = self.encode(span.tile, span.read_pixels())
        self._remembered[key] = embeddings
        nbytes = sum(each.nbytes for each in self._remembered.values())
        while nbytes > REMEMBERED_BYTES:
            nbytes -= self._remembered.popitem(last=False)[1].nbytes
        return embeddings

    def encode(self, tile: Tile, pixels: Array) -> Array:
        """Run the tower on one tile, and wait for its embeddings."""
        profiler = self._steps.profiler
        tower_pass = self._pass if self._pass and self._pass.tile == tile and not profiler.active else None
        self._pass = None  # Its memory is freed before that for another size is taken.
        tower_pass = tower_pass or record_tower(self._tower, tile, self._device, profiler)
        self._steps.timed += tower_pass.graphs.timed
        if tile.height * tile.width <= _KEPT_PIXELS and not profiler.active:
            self._pass = tower_pass
        tower_pass.pixels.write(pixels)
        tower_pass.graph.replay()
        return tower_pass.embeddings.numpy()
