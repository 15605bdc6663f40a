"""The warning that rounding has taken much of a merged LoRA, with a dtype that would keep it.

The size of the rounding errors does not tell. In a base of floats they may be far larger than the LoRA, which
survives because they are unrelated to it. In a quantized base they are smaller, and undo it: each weight goes back to
where it was. So the measure is how much of the LoRA's own direction the written rows have.
"""

from collections.abc import Iterable

from gpuffn.export.contents import contents_of
from gpuffn.export.file_types import FILE_TYPES
from gpuffn.export.written import Survival, Written
from gpuffn.formats.table import FORMATS
from gpuffn.io.checkpoint import Checkpoint
from gpuffn.llm.loading import make_plan

# Facts that were learned by heart outlast half the strength. This leaves a margin for what was learned less firmly.
_ENOUGH = 0.8
# A sample must do better, so that the whole file does not fall just short.
_ENOUGH_IN_A_SAMPLE = 0.85
_SAMPLED_PLACES = 4
_SAMPLED_ROWS = 16


def _sampled(tensors: Iterable[Written]) -> Survival:
    """Merge a few rows from several places of each matrix, since one matrix may hold several projections."""
    survival = Survival()
    for tensor in tensors:
        if tensor.change is not None:
            count = tensor.stored.row_count
            for start in range(0, count, max(_SAMPLED_ROWS, count // _SAMPLED_PLACES)):
                survival += tensor.rows(start, min(start + _SAMPLED_ROWS, count))[1]
    return survival


def _percent(survival: Survival) -> str:
    return f"{min(max(survival.share, 0), 1):.0%}"


def _advice(checkpoint: Checkpoint, failed: str) -> str:
    """Name the smallest dtype that keeps the LoRA, if any does."""
    for dtype, kind in FILE_TYPES.items():
        if dtype != failed and FORMATS[dtype].bits >= FORMATS[failed].bits:
            plan = make_plan(checkpoint, dtype)
            contents = contents_of(plan, plan.loader.matching, "")
            survival = _sampled(contents.tensors.values())
            if survival.share >= _ENOUGH_IN_A_SAMPLE:
                return f"Use --type {kind.spelling}, which keeps about {_percent(survival)}."
    return ""


def rounding_caveats(checkpoint: Checkpoint, dtype: str, tensors: Iterable[Written], survival: Survival) -> list[str]:
    """`survival` is what was measured as the `tensors` were written."""
    if survival.share >= _ENOUGH:
        return []
    sentences = [
        f"Rounding to {FILE_TYPES[dtype].spelling} kept only {_percent(survival)} of the LoRA, "
        "so this file may have lost what was learned."
    ]
    if advice := _advice(checkpoint, dtype):
        sentences.append(advice)
    if any(each.change is not None and not FORMATS[each.stored.dtype].is_float for each in tensors):
        sentences.append("The base is quantized already: merging into its unquantized original also keeps more.")
    return [" ".join(sentences)]
