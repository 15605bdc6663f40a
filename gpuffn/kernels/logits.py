"""What is done to rows of logits beside drawing from them: penalties, masks and log-probabilities."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from gpuffn.kernels.families import family_of
from gpuffn.kernels.operands import chunks, groups, row_chunks, row_span
from gpuffn.kernels.sampling import SETTINGS_WORDS
from gpuffn.runtime.bindings import Read, Write
from gpuffn.runtime.kernel import builtin
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import Tensor

EDIT_FIELDS = np.dtype([("row", "<u4"), ("token", "<u4"), ("penalty", "<f4"), ("shift", "<f4")])
"""An edit whose row does not exist is padding."""
LOGPROB_FIELDS = np.dtype([("token", "<u4"), ("logprob", "<f4")])

_QUADS, _ROWS = Read("u32", quads=True), {"rows": "u32", "vocabulary": "u32"}
EDIT = builtin("sample/edit.wgsl", {"edits": _QUADS, "logits": Write()}, _ROWS | {"count": "u32", "first_row": "u32"})
MASK = builtin("sample/mask.wgsl", {"masks": Read("u32"), "logits": Write()}, _ROWS)
_SLICES = _ROWS | {"slices": "u32", "top": "u32"}
LOGPROBS = builtin(
    "sample/logprobs.wgsl", {"logits": Read(), "summaries": Write("u32")}, _SLICES | {"slice_size": "u32"}
)
LOGPROBS_MERGE = builtin(
    "sample/logprobs_merge.wgsl",
    {"logits": Read(), "summaries": Read("u32"), "settings": _QUADS, "tokens": Read("u32"), "results": Write("u32")},
    _SLICES,
)
_LEAST_SLICE = 2048
_MOST_SLICES = 256  # one for each invocation of the merge


def _pieces(logits: Tensor) -> Iterator[tuple[int, int, dict[str, Any]]]:
    rows, vocabulary = logits.shape
    for first, count in row_chunks(logits.device, rows, vocabulary):
        yield first, count, {"logits": row_span(logits, first, count, vocabulary), "vocabulary": vocabulary}


def record_edits(recorder: CommandRecorder, logits: Tensor, edits: Tensor) -> None:
    """`edits` is u32 [edits, 4], with `EDIT_FIELDS`."""
    for first, rows, piece in _pieces(logits):
        for start, count in chunks(edits.shape[0], recorder.device.span_bytes // EDIT_FIELDS.itemsize):
            some = row_span(edits, start, count, 4)
            EDIT.record(recorder, groups(count, 64), **piece, edits=some, count=count, first_row=first, rows=rows)


def record_masks(recorder: CommandRecorder, logits: Tensor, masks: Tensor) -> None:
    """`masks` is u32 [rows, words], with a bit set for each token that is allowed."""
    words = masks.shape[1]
    for first, rows, piece in _pieces(logits):
        MASK.record(recorder, groups(rows * words, 64), **piece, masks=row_span(masks, first, rows, words), rows=rows)


def record_logprobs(
    recorder: CommandRecorder, logits: Tensor, settings: Tensor, tokens: Tensor, results: Tensor
) -> None:
    """A row of `results` gets `LOGPROB_FIELDS` of the row's target or else its token, and then of the likeliest."""
    words = results.shape[1]
    vocabulary = logits.shape[1]
    family = family_of(recorder.device)
    for first, rows, piece in _pieces(logits):
        # A few rows cannot fill a GPU, so each is cut into slices.
        wanted = min(_MOST_SLICES, groups(2 * family.busy_workgroups, rows)) if family.cooperative else 1
        slice_size = min(vocabulary, max(_LEAST_SLICE, groups(vocabulary, wanted)))
        slices = groups(vocabulary, slice_size)
        summaries = recorder.empty((rows, slices, words), "u32")
        shared: dict[str, Any] = {
            **piece,
            "summaries": summaries,
            "rows": rows,
            "slices": slices,
            "top": words // 2 - 1,
        }
        LOGPROBS.record(recorder, rows * slices, **shared, slice_size=slice_size)
        LOGPROBS_MERGE.record(
            recorder,
            rows,
            label="logprobs",
            **shared,
            settings=row_span(settings, first, rows, SETTINGS_WORDS),
            tokens=row_span(tokens, first, rows),
            results=row_span(results, first, rows, words),
        )
