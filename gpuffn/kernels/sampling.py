"""Choosing each sequence's next token on the GPU."""

import struct
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gpuffn.checks import Array
from gpuffn.kernels.families import family_of
from gpuffn.kernels.operands import MAX_CLASSES, chunks, groups, row_chunks, row_span
from gpuffn.kernels.positions import Positions
from gpuffn.runtime.bindings import Read, Write
from gpuffn.runtime.device import Device
from gpuffn.runtime.kernel import builtin
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import Tensor, tensor, zeros

SETTINGS_WORDS = 8
_SETTINGS = struct.Struct("<4I4f")

_CHUNK = 1024
_SLICE = 2 * _CHUNK
_MAX_SLICES = 128  # shaders/sample/finish.wgsl has a lane for each
_TALLY_WORDS = 4 + 64 + 2048  # as shaders/sample/digits.wgsl lays them out
_TOP_K_STAGES, _TOP_P_STAGES = (0, 1, 2), (3, 4, 5)

_QUADS, _OPTIONAL_QUADS = Read("u32", quads=True), Read("u32", quads=True, optional=True)
_ROW = {"logits": Read(), "positions": _QUADS, "settings": _QUADS, "seen": Read("u32")}
_RESULTS = {"seen": Write("u32"), "tokens": Write("u32")}
_SLICING = {"vocabulary": "u32", "slices": "u32", "slice_size": "u32"}

WHOLE = builtin("sample/whole.wgsl", _ROW | _RESULTS, {"vocabulary": "u32"})
SURVEY = builtin("sample/survey.wgsl", _ROW | {"peaks": Write("u32", quads=True)}, _SLICING)
TALLY = builtin(
    "sample/tally.wgsl",
    _ROW | {"peaks": _OPTIONAL_QUADS, "earlier": _OPTIONAL_QUADS, "tallies": Write("u32", quads=True)},
    _SLICING | {"earlier_stage": "u32", "stage": "u32"},
)
DRAW = builtin(
    "sample/draw.wgsl",
    _ROW | {"peaks": _QUADS, "earlier": _OPTIONAL_QUADS, "winners": Write("u32")},
    _SLICING | {"earlier_stage": "u32"},
)
FINISH = builtin(
    "sample/finish.wgsl",
    {"winners": Read("u32"), "positions": _QUADS} | _RESULTS,
    {"vocabulary": "u32", "slices": "u32"},
)

BAN = builtin(
    "sample/ban.wgsl",
    {"bans": Read("u32"), "settings": _QUADS, "logits": Write()},
    {"count": "u32", "rows": "u32", "vocabulary": "u32"},
)

NO_TOKEN = 2**32 - 1
"""What is drawn from logits whose largest is not finite."""
ALWAYS = 2**32 - 1


class Filters(NamedTuple):
    """Those that a recording has dispatches for. It serves any row that uses no others, with the same result."""

    top_k: bool
    top_p: bool


NO_FILTERS, ALL_FILTERS = Filters(False, False), Filters(True, True)


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    seed: int = 0

    def words(self, draw: int) -> Array:
        """The settings of a sequence's draw number `draw`, as shaders/sample/row.wgsl reads them."""
        key = divmod(self.seed % 2**64, 2**32)
        temperature = min(self.temperature, 1e20) if self.temperature > 1e-20 else 0.0  # its products stay finite
        floats = temperature, self.top_p, self.min_p, self.repetition_penalty
        return np.frombuffer(_SETTINGS.pack(*key, draw, min(self.top_k, MAX_CLASSES), *floats), "<u4")


def _slice_size(device: Device, vocabulary: int) -> int:
    """The logits that one workgroup takes. A software adapter takes whole rows: its dispatches and barriers are dear."""
    if not family_of(device).cooperative:
        return vocabulary
    most = max(1, min(_MAX_SLICES, device.span_bytes // (4 * _TALLY_WORDS)))
    return max(_SLICE, groups(vocabulary, most * _CHUNK) * _CHUNK)


class Sampler:
    """For each slot, its latest token and a bit for each token that it has seen."""

    def __init__(self, device: Device, slots: int, vocabulary: int, bans: Mapping[int, int] | None = None) -> None:
        """`bans` has, for some tokens, the number of a sequence's first draws that cannot give them."""
        self._bans = tensor(list(bans.items()), "u32", device=device) if bans else None
        self._vocabulary, self._words = vocabulary, groups(vocabulary, 32)
        self._slice_size = _slice_size(device, vocabulary)
        self._slices = groups(vocabulary, self._slice_size)
        self.tokens = zeros(slots, "u32", device=device)
        self._seen = zeros((slots, self._words), "u32", device=device)

    def begin(self, slot: int, tokens: Sequence[int]) -> None:
        bits = np.zeros(32 * self._words, bool)
        bits[list(tokens)] = True
        self._seen.span(slot * self._words, self._words).write(np.packbits(bits, bitorder="little").view("<u4"))
        self.tokens.span(slot, 1).write([tokens[-1]])

    def filters_for(self, settings: Iterable[Array]) -> Filters:
        """What `record` needs for these rows of `Sampling.words`. A row in one slice needs no dispatch for a filter."""
        if self._slices == 1:
            return NO_FILTERS
        rows = (_SETTINGS.unpack(words.tobytes())[3:6] for words in settings)
        used = [(top_k > 0, top_p < 1) for top_k, temperature, top_p in rows if temperature > 0]
        return Filters(any(top_k for top_k, _ in used), any(top_p for _, top_p in used))

    def record_bans(self, recorder: CommandRecorder, logits: Tensor, settings: Tensor) -> None:
        if self._bans is None:
            return
        count = self._bans.shape[0]
        for first, rows in row_chunks(recorder.device, settings.shape[0], self._vocabulary):
            BAN.record(
                recorder,
                groups(rows * count, 64),
                bans=self._bans,
                settings=row_span(settings, first, rows, SETTINGS_WORDS),
                logits=row_span(logits, first, rows, self._vocabulary),
                count=count,
                rows=rows,
                vocabulary=self._vocabulary,
            )

    def record(
        self,
        recorder: CommandRecorder,
        logits: Tensor,
        positions: Positions,
        settings: Tensor,
        filters: Filters = ALL_FILTERS,
    ) -> None:
        device = recorder.device
        row_words = max(self._vocabulary, self._slices * _TALLY_WORDS) if self._slices > 1 else self._vocabulary
        _, fitting = next(row_chunks(device, positions.tokens, row_words))
        # A grid that fits one axis has no spare workgroups.
        at_once = min(fitting, device.limits["max-compute-workgroups-per-dimension"] // self._slices)
        for first, count in chunks(positions.tokens, at_once):
            rows: dict[str, Any] = {
                "logits": row_span(logits, first, count, self._vocabulary),
                "positions": row_span(positions.table, first, count, 4),
                "settings": row_span(settings, first, count, SETTINGS_WORDS),
                "seen": self._seen,
                "vocabulary": self._vocabulary,
            }
            if self._slices == 1:
                WHOLE.record(recorder, count, label="sample", tokens=self.tokens, **rows)
            else:
                self._record_slices(recorder, count, rows, filters)

    def _record_slices(self, recorder: CommandRecorder, count: int, rows: dict[str, Any], filters: Filters) -> None:
        """Three dispatches, and three more for each filter."""
        slices = count * self._slices
        shared: dict[str, Any] = rows | {"slices": self._slices, "slice_size": self._slice_size}
        peaks, winners = recorder.empty((slices, 4), "u32"), recorder.empty((slices, 2), "u32")
        SURVEY.record(recorder, slices, label="sample_survey", template={"weigh": filters.top_p}, peaks=peaks, **shared)
        shared |= {"earlier": None, "earlier_stage": 0}
        for stage in _TOP_K_STAGES * filters.top_k + _TOP_P_STAGES * filters.top_p:
            tallies, masses = recorder.empty((slices, _TALLY_WORDS), "u32"), peaks if stage in _TOP_P_STAGES else None
            TALLY.record(recorder, slices, label="sample_tally", stage=stage, peaks=masses, tallies=tallies, **shared)
            shared |= {"earlier": tallies, "earlier_stage": stage}
        DRAW.record(recorder, slices, label="sample_draw", peaks=peaks, winners=winners, **shared)
        FINISH.record(
            recorder,
            count,
            label="sample",
            winners=winners,
            positions=rows["positions"],
            seen=self._seen,
            tokens=self.tokens,
            vocabulary=self._vocabulary,
            slices=self._slices,
        )
