"""A weighted sum or a maximum over windows, one axis at a time. Pooling and interpolation are both that."""

import math
from collections.abc import Sequence
from typing import Any

from gpuffn.kernels.resample import Taps, record_resample
from gpuffn.ops.common import recorder
from gpuffn.ops.widening import in_dtype, widened
from gpuffn.runtime.tape import is_taping, track
from gpuffn.runtime.tensor import Tensor
from gpuffn.verify.families import RESAMPLING
from gpuffn.verify.proof import proving

_record_resample = proving(record_resample, RESAMPLING)


def _along(kind: str, x: Tensor, axis: int, taps: Taps) -> Tensor:
    outer = math.prod(x.shape[:axis])
    inner = math.prod(x.shape[axis + 1 :])

    def folded(values: Tensor) -> Tensor:
        return recorder().contiguous(values).span(0, outer, values.shape[axis], inner)

    output = recorder().empty((*x.shape[:axis], len(taps.rows), *x.shape[axis + 1 :]))
    winners = folded(recorder().empty(output.shape, "u32")) if kind == "max" and is_taping() else None
    _record_resample(recorder(), kind, folded(x), taps, folded(output), winners)

    def rule(grads: list[Any], _: list[bool]) -> list[Tensor]:
        result = recorder().empty(x.shape)
        undoing = "unpool" if kind == "max" else "sum"
        _record_resample(recorder(), undoing, folded(grads[0]), taps.transposed(x.shape[axis]), folded(result), winners)
        return [result]

    track([x], [output], rule)
    return output


def resampled(kind: str, x: Tensor, taps: Sequence[Taps]) -> Tensor:
    """`kind` is "sum" or "max", and `taps` has one entry for each of the last axes."""
    result = widened(x)
    # With the last axis first, the winner among equal maxima is the first in reading order, as in PyTorch.
    for axis, each in zip(reversed(range(x.ndim)), reversed(taps), strict=False):
        result = _along(kind, result, axis, each)
    return in_dtype(result, x.dtype)
