"""Resizing signals, images and volumes. The host works out where each result lies, as PyTorch does."""

import math
from collections.abc import Sequence

import numpy as np

from gpuffn import checks
from gpuffn.checks import Array
from gpuffn.errors import ArgumentError
from gpuffn.kernels.operands import Operand
from gpuffn.kernels.resample import Taps
from gpuffn.ops.common import float_operand, tensor_op
from gpuffn.ops.resampling import resampled
from gpuffn.ops.spatial import Sizes, per_axis, spatial_sizes
from gpuffn.runtime.tensor import Tensor

_SPATIAL_RANKS = {
    "nearest": (1, 2, 3),
    "nearest-exact": (1, 2, 3),
    "linear": (1,),
    "bilinear": (2,),
    "bicubic": (2,),
    "trilinear": (3,),
}
_CUBIC_SLOPE = -0.75  # of Keys's kernel at a distance of 1


def _cubic_weights(distances: Array) -> Array:
    near = ((_CUBIC_SLOPE + 2) * distances - (_CUBIC_SLOPE + 3)) * distances**2 + 1
    far = _CUBIC_SLOPE * (distances - 1) * (distances - 2) ** 2
    return np.asarray(np.where(distances <= 1, near, far))


def _nearest_taps(size: int, count: int, step: float, is_centred: bool) -> Taps:
    if not is_centred and count in (size, 2 * size):
        step = size / count  # PyTorch copies or doubles such an axis, whatever the factor was.
    # It is in f32 because PyTorch's is, and the rounding decides between two neighbours.
    places = (np.arange(count, dtype=np.float32) + np.float32(0.5 * is_centred)) * np.float32(step)
    return Taps(np.minimum(places.astype(np.int64), size - 1)[:, None], np.ones((count, 1)))


def _taps(mode: str, size: int, count: int, step: float, align_corners: bool) -> Taps:
    """From an axis of `size` values to one of `count`, which lie `step` apart on it."""
    if mode.startswith("nearest"):
        return _nearest_taps(size, count, step, mode == "nearest-exact")
    is_cubic = mode == "bicubic"
    if align_corners or (count == size and not is_cubic):
        places = np.linspace(0, size - 1, count)
    else:
        places = (np.arange(count) + 0.5) * step - 0.5
    rows = np.floor(places).astype(np.int64)[:, None] + (np.arange(-1, 3) if is_cubic else np.arange(2))
    distances = np.abs(places[:, None] - rows)
    return Taps(np.clip(rows, 0, size - 1), _cubic_weights(distances) if is_cubic else 1 - distances)


@tensor_op
def interpolate(
    input: Operand,
    size: Sizes | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
) -> Tensor:
    """Resize the axes after [batch, channels] to `size`, or by `scale_factor`, as in PyTorch.

    `mode` is "nearest" or "nearest-exact"; or "linear" for one spatial axis, "bilinear" or "bicubic" for two, and
    "trilinear" for three.
    """
    x = float_operand("input", input)
    sizes = x.shape[2:]
    ranks = _SPATIAL_RANKS[checks.choice("mode", mode, _SPATIAL_RANKS)]
    if len(sizes) not in ranks or not all(sizes):
        raise ArgumentError(
            f"input must be [batch, channels] and then {' or '.join(map(str, ranks))} spatial axes that are not empty "
            f"for the mode {mode!r}, got shape {x.shape}"
        )
    if align_corners is not None and mode.startswith("nearest"):
        raise ArgumentError(f"align_corners must be None for the mode {mode!r}, got {align_corners}")
    if (size is None) == (scale_factor is None):
        raise ArgumentError(f"interpolate needs either size or scale_factor, got {size} and {scale_factor}")

    if size is None:
        factors = [checks.positive("scale_factor", each) for each in per_axis("scale_factor", scale_factor, len(sizes))]
        scaled = [math.floor(old * factor) for old, factor in zip(sizes, factors, strict=True)]
        counts = spatial_sizes("each size after scale_factor", scaled, len(sizes))
    else:
        counts = spatial_sizes("size", size, len(sizes))
    if size is None and not recompute_scale_factor:
        steps = [1 / factor for factor in factors]
    else:
        steps = [old / new for old, new in zip(sizes, counts, strict=True)]
    axes = zip(sizes, counts, steps, strict=True)
    return resampled("sum", x, [_taps(mode, old, new, step, bool(align_corners)) for old, new, step in axes])
