"""Where a request's images are among its tokens. This is plain data, and touches no device."""

import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from gpuffn.checks import Array
from gpuffn.kernels.positions import Place
from gpuffn.models.vision import Tile


@dataclass(eq=False)
class TileSpan:
    """The consecutive positions whose embeddings come from one tile of an image."""

    start: int
    tile: Tile
    identity: int
    """This number stands for the tile's content in the cache. No token's id is as large."""
    read_pixels: Callable[[], Array]
    embeddings: Array | None = None
    """They are held here from the first step that needs them to the last."""

    @property
    def stop(self) -> int:
        return self.start + self.tile.tokens


class ImageSpans:
    def __init__(self, spans: Sequence[TileSpan] = (), seen_whole: bool = False, on_grid: bool = False) -> None:
        """With `seen_whole`, a tile's tokens attend to all of that tile. With `on_grid`, RoPE sees rows and columns."""
        self.spans = spans
        self._seen_whole = seen_whole
        self._on_grid = on_grid
        self._stops = [span.stop for span in spans]
        self._lags = [0]
        """After so many tiles, RoPE's position is this far behind. On a grid, a tile is as long as its longer side."""
        for span in spans:
            tile = span.tile
            self._lags.append(self._lags[-1] + (tile.tokens - max(tile.rows, tile.columns) if on_grid else 0))

    def __bool__(self) -> bool:
        return bool(self.spans)

    def within(self, start: int, stop: int) -> list[TileSpan]:
        """Return the spans that have any of these positions."""
        found = []
        for index in range(bisect.bisect_right(self._stops, start), len(self.spans)):
            if self.spans[index].start >= stop:
                break
            found.append(self.spans[index])
        return found

    def identified(self, tokens: list[int], start: int) -> list[int]:
        """Return the `tokens` from position `start` on, with the identity of each tile in place of its ids."""
        stop = start + len(tokens)
        tokens = list(tokens)
        for span in self.within(start, stop):
            first = max(span.start, start) - start
            end = min(span.stop, stop) - start
            tokens[first:end] = [span.identity] * (end - first)
        return tokens

    def last_cut(self, start: int, stop: int) -> int:
        """Return the furthest position, up to `stop`, at which a chunk that begins at `start` may end."""
        if self._seen_whole:
            for span in self.within(stop, stop + 1):
                return max(start, span.start)
        return stop

    def place(self, position: int) -> Place:
        index = bisect.bisect_right(self._stops, position)
        lag = self._lags[index]
        if index == len(self.spans) or position < self.spans[index].start:
            return Place(position, lag=lag)
        span = self.spans[index]
        ahead = span.stop - 1 - position if self._seen_whole else 0
        if not self._on_grid:
            return Place(position, in_image=True, ahead=ahead)
        offset = position - span.start
        row, column = divmod(offset, span.tile.columns)
        return Place(position, in_image=True, ahead=ahead, lag=lag + offset, row=row, column=column)
