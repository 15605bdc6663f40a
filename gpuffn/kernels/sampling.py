"""Choosing each sequence's next token on the GPU."""

import struct
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from gpuffn.kernels.families import family_of
from gpuffn.kernels.operands import MAX_CLASSES, chunks, groups, row_chunks, row_span
from gpuffn.runtime.bindings import Read, Write
from gpuffn.runtime.device import Device
from gpuffn.runtime.kernel import builtin
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import Tensor

SETTINGS_WORDS = 8
_SETTINGS = struct.Struct("<4I3fI")

_CHUNK = 1024
_SLICE = 2 * _CHUNK
_MAX_SLICES = 128  # shaders/sample/finish.wgsl has a lane for each
_TALLY_WORDS = 4 + 64 + 2048  # as shaders/sample/digits.wgsl lays them out
_TOP_K_STAGES, _TOP_P_STAGES = (0, 1, 2), (3, 4, 5)

_QUADS, _OPTIONAL_QUADS = Read("u32", quads=True), Read("u32", quads=True, optional=True)
_ROW = {"logits": Read(), "settings": _QUADS}
_SLICING = {"vocabulary": "u32", "slices": "u32", "slice_size": "u32"}

WHOLE = builtin("sample/whole.wgsl", _ROW | {"tokens": Write("u32")}, {"vocabulary": "u32"})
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
FINISH = builtin("sample/finish.wgsl", {"winners": Read("u32"), "tokens": Write("u32")}, {"slices": "u32"})

NO_TOKEN = 2**32 - 1
"""What is drawn from logits whose largest is not finite."""
_LEAST_TEMPERATURE = 1e-20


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
    seed: int = 0

    def words(self, draw: int, target: int = NO_TOKEN) -> bytes:
        """The settings of a sequence's draw number `draw`, as shaders/sample/row.wgsl reads them.

        With a `target`, the log-probability is that token's, and not the drawn one's.
        """
        key = divmod(self.seed % 2**64, 2**32)
        temperature = (
            min(self.temperature, 1e20) if self.temperature > _LEAST_TEMPERATURE else 0.0
        )  # its products stay finite
        return _SETTINGS.pack(*key, draw, min(self.top_k, MAX_CLASSES), temperature, self.top_p, self.min_p, target)


def _slice_size(device: Device, vocabulary: int) -> int:
    """The logits that one workgroup takes. A software adapter takes whole rows: its dispatches and barriers are dear."""
    if not family_of(device).cooperative:
        return vocabulary
    most = max(1, min(_MAX_SLICES, device.span_bytes // (4 * _TALLY_WORDS)))
    return max(_SLICE, groups(vocabulary, most * _CHUNK) * _CHUNK)


def filters_for(device: Device, vocabulary: int, rows: Iterable[Sampling]) -> Filters:
    """What `record_sampling` needs for these rows. A row in one slice needs no dispatch for a filter."""
    drawing = [each for each in rows if each.temperature > _LEAST_TEMPERATURE]
    if not drawing or _slice_size(device, vocabulary) >= vocabulary:
        return NO_FILTERS
    return Filters(any(each.top_k > 0 for each in drawing), any(each.top_p < 1 for each in drawing))


def record_sampling(
    recorder: CommandRecorder, logits: Tensor, settings: Tensor, tokens: Tensor, filters: Filters = ALL_FILTERS
) -> None:
    """Draw one of `tokens` from each row of `logits`, by that row of `Sampling.words`."""
    device, (total, vocabulary) = recorder.device, logits.shape
    slices = groups(vocabulary, _slice_size(device, vocabulary))
    _, fitting = next(row_chunks(device, total, max(vocabulary, slices * _TALLY_WORDS) if slices > 1 else vocabulary))
    # A grid that fits one axis has no spare workgroups.
    for first, count in chunks(total, min(fitting, device.limits["max-compute-workgroups-per-dimension"] // slices)):
        rows: dict[str, Any] = {
            "logits": row_span(logits, first, count, vocabulary),
            "settings": row_span(settings, first, count, SETTINGS_WORDS),
            "vocabulary": vocabulary,
        }
        if slices == 1:
            WHOLE.record(recorder, count, label="sample", tokens=tokens.span(first, count), **rows)
        else:
            rows |= {"slices": slices, "slice_size": _slice_size(device, vocabulary)}
            _record_slices(recorder, rows, tokens.span(first, count), filters)


def _record_slices(recorder: CommandRecorder, rows: dict[str, Any], tokens: Tensor, filters: Filters) -> None:
    """Three dispatches, and three more for each filter."""
    slices = tokens.size * rows["slices"]
    peaks, winners = recorder.empty((slices, 4), "u32"), recorder.empty((slices, 2), "u32")
    SURVEY.record(recorder, slices, label="sample_survey", template={"weigh": filters.top_p}, peaks=peaks, **rows)
    shared: dict[str, Any] = rows | {"earlier": None, "earlier_stage": 0}
    for stage in _TOP_K_STAGES * filters.top_k + _TOP_P_STAGES * filters.top_p:
        tallies, masses = recorder.empty((slices, _TALLY_WORDS), "u32"), peaks if stage in _TOP_P_STAGES else None
        TALLY.record(recorder, slices, label="sample_tally", stage=stage, peaks=masses, tallies=tallies, **shared)
        shared |= {"earlier": tallies, "earlier_stage": stage}
    DRAW.record(recorder, slices, label="sample_draw", peaks=peaks, winners=winners, **shared)
    FINISH.record(recorder, tokens.size, label="sample", winners=winners, tokens=tokens, slices=rows["slices"])
