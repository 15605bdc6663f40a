"""What a language model is called on: the tokens of several sequences, one after another, with no padding between."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from gpuffn import checks
from gpuffn.checks import Array
from gpuffn.errors import ArgumentError, StateError
from gpuffn.kernels.embedding import DRAWN
from gpuffn.kernels.operands import groups
from gpuffn.kernels.positions import BLOCK, IN_IMAGE, BlockTables, Positions
from gpuffn.nn.batch import Batch
from gpuffn.nn.cache import RECURRENT, Cache, CacheSpec
from gpuffn.ops.elementwise import compute, where
from gpuffn.ops.indexing import gather, token_rows
from gpuffn.runtime.device import Device
from gpuffn.runtime.op import recording
from gpuffn.runtime.tensor import Tensor, convert, tensor, zeros
from gpuffn.runtime.weight import WeightBuffer


def _checked_sequences(sequences: Sequence[ArrayLike]) -> list[Array]:
    arrays = [convert("sequences", each, "u32") for each in sequences]
    if any(each.ndim != 1 for each in arrays) or not sum(map(len, arrays)):
        raise ArgumentError("sequences must be a list of lists of token ids, with at least one token")
    return arrays


def packed_places(lengths: Sequence[int]) -> tuple[Array, Array]:
    """The `positions` and the `spans` of a packed batch of sequences of these lengths."""
    ends = np.cumsum(lengths)
    spans = np.repeat(np.stack([ends - lengths, ends], -1), lengths, 0)
    return np.arange(len(spans)) - spans[:, 0], spans


@dataclass(frozen=True)
class PackedBatch(Batch):
    """Whole sequences, for encoding or training. They need no cache, and attention over them has a gradient."""

    token_ids: Tensor
    token_positions: Tensor
    spans: Tensor
    """u32 [tokens, 2]: the first token of each one's sequence, and the token after its last."""
    types: Tensor
    """u32 [tokens]: which text of a pair each belongs to."""
    shared: dict[object, tuple[Tensor, Tensor]] = field(default_factory=dict)
    """The keys and values that later layers read too."""
    longest: int = 0
    """The length of its longest sequence, or 0 where its maker checks the lengths."""

    @classmethod
    def of(cls, sequences: Sequence[ArrayLike], *, device: Device | None = None) -> Self:
        """A batch of some lists of token ids."""
        arrays = _checked_sequences(sequences)
        ids = np.concatenate(arrays)
        positions, spans = packed_places([len(each) for each in arrays])
        return cls(
            token_ids=tensor(ids, "u32", device=device),
            token_positions=tensor(positions, "u32", device=device),
            spans=tensor(spans, "u32", device=device),
            types=zeros(len(ids), "u32", device=device),
            longest=max(map(len, arrays)),
        )

    @property
    def ids(self) -> Tensor:
        return self.token_ids

    @property
    def positions(self) -> Tensor:
        return self.token_positions


@dataclass(frozen=True)
class PagedBatch(Batch):
    """The next tokens of some sequences, whose earlier tokens are in a cache."""

    given_ids: Tensor
    places: Positions
    cache: Cache
    drawn: Tensor | None = None
    """The tokens that the previous step drew, which the host has not read yet. An id of `DRAWN + i` is the i-th."""
    image_rows: Tensor | None = None
    """[tokens, hidden size], with the embedding of each token that belongs to an image."""
    _claimed: set[CacheSpec[Any]] = field(default_factory=set, init=False)

    @classmethod
    def of(cls, cache: Cache, sequences: Sequence[ArrayLike], starts: Sequence[int] | None = None) -> Self:
        """A batch of some lists of token ids, which go on from the positions `starts`, or else from 0.

        The i-th list always has the same place in the cache, which grows to hold it. A list may be empty.
        """
        arrays = _checked_sequences(sequences)
        starts = [0] * len(arrays) if starts is None else [checks.integer("starts", each, 0) for each in starts]
        checks.same_shape("starts", (len(starts),), (len(arrays),))
        spans = [range(start, start + len(ids)) for start, ids in zip(starts, arrays, strict=True)]
        _require_continuations(cache, spans)
        ids = tensor(np.concatenate(arrays), "u32", device=cache.device)
        places = _fixed_places(cache, spans)
        cache.lengths |= {index: span.stop for index, span in enumerate(spans) if span}
        return cls(ids, places, cache)

    def claim(self, spec: CacheSpec[Any]) -> None:
        """A layer calls this before it writes its state. A second write would replace the first."""
        if spec in self._claimed:
            raise StateError(
                "This layer has been called on this batch already, and has one place in the cache. "
                "Make a new batch for each step, and a new layer for each place in the model."
            )
        self._claimed.add(spec)

    @property
    def ids(self) -> Tensor:
        given = self.given_ids
        drawn = self.drawn
        if drawn is None:
            return given

        def resolved(_: object) -> Tensor:
            rows = compute("drawn_rows", f"a % {DRAWN}u", [given], "u32", "u32")
            return where(given == rows, given, gather(drawn, rows))

        return recording(None, given.device, "ids", resolved)

    def with_images(self, embeddings: Tensor) -> Tensor:
        if self.image_rows is None:
            return embeddings
        return where((self.places.tokens[:, 3:] & IN_IMAGE) != 0, self.image_rows, embeddings)

    def rows_of(self, table: WeightBuffer, scale: float) -> Tensor:
        return token_rows(self.given_ids, table, scale, self.drawn)

    @property
    def positions(self) -> Tensor:
        return self.places.tokens[:, 0]


def _require_continuations(cache: Cache, spans: Sequence[range]) -> None:
    """Each sequence must start again, or go on from tokens that are in the cache."""
    for index, span in enumerate(spans):
        if not span:
            continue
        if span.stop > cache.context:
            raise ArgumentError(f"a sequence must fit the cache's context of {cache.context}, got {span.stop} tokens")
        length = cache.lengths.get(index, 0)
        # A recurrent state cannot be wound back.
        is_held = span.start == length if RECURRENT in cache.sizes else span.start <= length
        if span.start and not is_held:
            raise ArgumentError(
                f"starts[{index}] must be 0, or where its {length} tokens in the cache end, got {span.start}"
            )
        if span.start and cache.long_after and (length > cache.long_after) != (span.stop > cache.long_after):
            raise ArgumentError(f"a sequence that crosses {cache.long_after} tokens must be read again from 0")


def _fixed_places(cache: Cache, spans: Sequence[range]) -> Positions:
    """Give each sequence the blocks of a whole context. `spans` has the positions of each one's new tokens."""
    width = groups(cache.context, BLOCK)
    tokens: list[tuple[int, ...]] = []
    sequences = []
    for index, span in enumerate(spans):
        is_long = cache.long_after is not None and span.stop > cache.long_after
        if span:
            sequences.append((len(tokens), len(span), index, span.start))
            tokens += [(position, index * width, is_long, 1) for position in span]

    blocks = np.arange(len(spans) * width)
    tables = {}
    for group, size in cache.sizes.items():
        cache.grow(group, max(size, len(spans) if group == RECURRENT else len(blocks)))
        if group != RECURRENT:
            parts = cache.parts(group, [blocks.tolist()])
            tables[group.window] = BlockTables(tensor(blocks, "u32", device=cache.device), parts)
    return Positions(
        tokens=tensor(tokens, "u32", device=cache.device),
        sequences=tensor(sequences, "u32", device=cache.device),
        length=width * BLOCK,
        is_decode=len(tokens) == len(sequences),
        block_tables=tables,
    )
