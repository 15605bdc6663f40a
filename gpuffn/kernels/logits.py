"""What is done to rows of logits beside drawing from them: penalties, masks and log-probabilities."""

from collections.abc import Iterator
from typing import Any

import numpy as np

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
LOGPROBS = builtin(
    "sample/logprobs.wgsl",
    {"logits": Read(), "settings": _QUADS, "tokens": Read("u32"), "results": Write("u32")},
    {"vocabulary": "u32", "top": "u32"},
)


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
    for first, rows, piece in _pieces(logits):
        LOGPROBS.record(
            recorder,
            rows,
            **piece,
            settings=row_span(settings, first, rows, SETTINGS_WORDS),
            tokens=row_span(tokens, first, rows),
            results=row_span(results, first, rows, words),
            top=words // 2 - 1,
        )
