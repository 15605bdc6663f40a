"""Whole sequences side by side in one step, for encoding and for training."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from gpuffn.checks import Array
from gpuffn.nn.inputs import PackedBatch, packed_places
from gpuffn.runtime.device import Device
from gpuffn.runtime.tensor import zeros


class PackedInputs:
    """A batch of `tokens` whose values can be written anew before each replay."""

    def __init__(self, device: Device, tokens: int) -> None:
        self._tokens = tokens
        self._words = zeros(5 * tokens, "u32", device=device)
        self.batch = PackedBatch(
            token_ids=self._words.span(0, tokens),
            token_positions=self._words.span(tokens, tokens),
            types=self._words.span(2 * tokens, tokens),
            spans=self._words.span(3 * tokens, tokens, 2),
        )

    def write(self, sequences: Sequence[Array], second_texts: Sequence[int] | None = None) -> Array:
        """Return where each sequence starts. `second_texts` has, for each, the position from which its type is 1."""
        lengths = [len(ids) for ids in sequences]
        used = sum(lengths)
        # Each token of padding is a sequence of its own.
        positions, spans = packed_places(lengths + [1] * (self._tokens - used))
        ids = np.zeros(self._tokens, np.uint32)
        ids[:used] = np.concatenate(sequences)
        types = np.zeros(self._tokens, np.uint32)
        if second_texts is not None:
            types[:used] = positions[:used] >= np.repeat(second_texts, lengths)
        self._words.write(np.concatenate([ids, positions, types, spans.ravel()]))
        starts: Array = np.cumsum(lengths) - lengths
        return starts


class Pack(NamedTuple):
    members: range
    tokens: int


def packs(lengths: Iterable[int], most_tokens: int, most_sequences: int) -> Iterator[Pack]:
    """Consecutive sequences. One that is over `most_tokens` is a pack by itself."""
    first = 0
    end = 0
    tokens = 0
    for length in lengths:
        if end > first and (tokens + length > most_tokens or end - first == most_sequences):
            yield Pack(range(first, end), tokens)
            first = end
            tokens = 0
        end += 1
        tokens += length
    if end > first:
        yield Pack(range(first, end), tokens)
