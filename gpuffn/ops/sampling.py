"""Choosing each sequence's next token on the GPU."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gpuffn.checks import Array
from gpuffn.ops.operands import MAX_CLASSES, groups, row_chunks, row_span
from gpuffn.ops.places import Places
from gpuffn.runtime.bindings import Read, Write
from gpuffn.runtime.device import Device
from gpuffn.runtime.kernel import builtin
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import Tensor, zeros

SETTINGS_WORDS = 8

SAMPLE = builtin(
    "sample.wgsl",
    {
        "logits": Read(),
        "places": Read("u32", quads=True),
        "settings": Read("u32", quads=True),
        "seen": Write("u32"),
        "tokens": Write("u32"),
    },
    {"vocabulary": "u32"},
)


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    seed: int = 0

    def words(self, draw: int) -> Array:
        """The settings of a sequence's draw number `draw`, as shaders/sample.wgsl reads them."""
        key = divmod(self.seed % 2**64, 2**32)
        temperature = min(self.temperature, 1e20) if self.temperature > 1e-20 else 0.0  # its products stay finite
        floats = temperature, self.top_p, self.min_p, self.repetition_penalty
        return np.frombuffer(struct.pack("<4I4f", *key, draw, min(self.top_k, MAX_CLASSES), *floats), "<u4")


class Sampler:
    """For each slot, its latest token and a bit for each token that it has seen."""

    def __init__(self, device: Device, slots: int, vocabulary: int) -> None:
        self._vocabulary, self._words = vocabulary, groups(vocabulary, 32)
        self.tokens = zeros(slots, "u32", device=device)
        self._seen = zeros((slots, self._words), "u32", device=device)

    def begin(self, slot: int, tokens: Sequence[int]) -> None:
        bits = np.zeros(32 * self._words, bool)
        bits[list(tokens)] = True
        self._seen.span(slot * self._words, self._words).write(np.packbits(bits, bitorder="little").view("<u4"))
        self.tokens.span(slot, 1).write([tokens[-1]])

    def record(self, recorder: CommandRecorder, logits: Tensor, places: Places, settings: Tensor) -> None:
        for first, count in row_chunks(recorder.device, places.tokens, self._vocabulary):
            SAMPLE.record(
                recorder,
                count,
                logits=row_span(logits, first, count, self._vocabulary),
                places=row_span(places.table, first, count, 4),
                settings=row_span(settings, first, count, SETTINGS_WORDS),
                seen=self._seen,
                tokens=self.tokens,
                vocabulary=self._vocabulary,
            )
