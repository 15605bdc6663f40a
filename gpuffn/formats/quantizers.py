"""Floats to ggml's blocks."""

import numpy as np

from gpuffn.checks import Array
from gpuffn.formats import blocks as layouts


def _ratio(numerator: Array | float, denominator: Array) -> Array:
    """The quotient, or 0 where the denominator is too small to divide by."""
    usable = np.abs(denominator) > 1e-30
    return np.where(usable, numerator / np.where(usable, denominator, 1), 0).astype(np.float32)


def _words(quants: Array) -> Array:
    return np.ascontiguousarray(quants, np.uint8).reshape(len(quants), -1).view("<u4")


def _extreme(values: Array) -> Array:
    """The value of the largest magnitude along the last axis, with its sign."""
    return np.take_along_axis(values, np.abs(values).argmax(-1)[..., None], -1)


def q8_0(values: Array) -> Array:
    blocks = np.empty(len(values), layouts.Q8_0)
    scale = np.abs(values).max(axis=1) / 127
    blocks["d"] = scale
    blocks["qs"] = np.rint(values * _ratio(1.0, scale)[:, None])
    return blocks


def q5_0(values: Array) -> Array:
    blocks = np.empty(len(values), layouts.Q5_0)
    scale = _extreme(values) / -16
    quants = np.clip(np.rint(values * _ratio(1.0, scale)) + 16, 0, 31).astype(np.uint8)
    blocks["d"] = scale[:, 0]
    blocks["qh"] = np.packbits(quants >> 4, axis=1, bitorder="little").view("<u4")[:, 0]
    blocks["qs"] = _words((quants[:, :16] & 15) | (quants[:, 16:] << 4))
    return blocks


def q6_k(values: Array) -> Array:
    blocks = np.empty(len(values), layouts.Q6_K)
    groups = values.reshape(-1, 16, 16)
    wanted = _extreme(groups)[..., 0] / -32
    blocks["d"] = _extreme(wanted)[:, 0] / -128
    unit = blocks["d"].astype(np.float32)[:, None]
    blocks["scales"] = np.clip(np.rint(_ratio(wanted, unit)), -128, 127)
    quants = np.clip(np.rint(groups * _ratio(1.0, unit * blocks["scales"])[..., None]) + 32, 0, 63)
    quants = quants.astype(np.uint8).reshape(-1, 2, 4, 32)
    blocks["ql"] = _words((quants[:, :, :2] & 15) | (quants[:, :, 2:] << 4))
    blocks["qh"] = _words(np.bitwise_or.reduce(quants >> 4 << np.arange(0, 8, 2, dtype=np.uint8)[:, None], axis=2))
    return blocks


class _SubBlocks:
    """Sub-blocks of 32 weights, one a column, to be fitted by scale · quant − minimum with quants in 0..15.

    Errors are weighted towards large values, which matter most to a product.
    """

    def __init__(self, values: Array) -> None:
        self.values = np.ascontiguousarray(values.reshape(-1, 32).T)
        self.importance = np.abs(self.values) + np.sqrt(np.square(self.values).mean(axis=0))
        self.importance *= _ratio(1.0, self.importance.sum(axis=0))
        self.weighted = self.importance * self.values
        self.mean = self.weighted.sum(axis=0)

    def round(self, scale: Array, minimum: Array) -> Array:
        quants: Array = self.values + minimum
        quants *= _ratio(1.0, scale)
        return np.clip(np.rint(quants, out=quants), 0, 15, out=quants)

    def moments(self, scale: Array, minimum: Array) -> tuple[Array, Array, Array]:
        """Weighted means of q, q² and q·x, for the quants q that this scale and minimum give."""
        quants = self.round(scale, minimum)
        weighted = self.importance * quants
        return weighted.sum(0), np.einsum("kn,kn->n", weighted, quants), np.einsum("kn,kn->n", self.weighted, quants)

    def error(self, scale: Array, minimum: Array, q: Array, qq: Array, qx: Array) -> Array:
        """The weighted squared error, less the mean of x², which no choice affects."""
        error: Array = scale * (scale * qq - 2 * (qx + minimum * q)) + minimum * (minimum + 2 * self.mean)
        return error

    def refit(self, scale: Array, minimum: Array) -> Array:
        """Round, then the least-squares (error, scale, minimum) for those quants. A minimum cannot be negative."""
        q, qq, qx = self.moments(scale, minimum)
        variance = qq - q * q
        scale = np.where(variance > 1e-3, _ratio(qx - q * self.mean, variance), scale)
        minimum = scale * q - self.mean
        scale, minimum = np.where(minimum < 0, _ratio(qx, qq), scale), np.maximum(minimum, 0)
        return np.stack([self.error(scale, minimum, q, qq, qx), scale, minimum])


def _best(candidates: list[Array]) -> tuple[Array, Array]:
    """Of (error, scale, minimum) triples, each sub-block's scale and minimum with the least error."""
    best = candidates[0]
    for candidate in candidates[1:]:
        best = np.where(candidate[0] < best[0], candidate, best)
    return best[1], best[2]


def q4_k(values: Array) -> Array:
    subs = _SubBlocks(values)
    depth = np.maximum(-subs.values.min(axis=0), 0)
    span = subs.values.max(axis=0) + depth
    # Grids that overshoot or clip each end of the range, in steps of the grid.
    margins = [(0, 0), (-0.35, -0.35), (0.35, 0.35), (-0.35, 0.35), (0.35, -0.35), (0, 0.7), (0, -0.7)]
    starts = [(span / (15 + below + above), below) for below, above in margins]
    scale, minimum = _best([subs.refit(step, depth - below * step) for step, below in starts])

    # The eight scales and minima of a block are themselves 6-bit multiples of two f16 units.
    blocks = np.empty(len(values), layouts.Q4_K)
    for name, wanted in (("d", scale), ("dmin", minimum)):
        blocks[name] = _half_at_least(wanted.reshape(-1, 8).max(axis=1) / 63)
    scale_unit, min_unit = (np.repeat(blocks[name].astype(np.float32), 8) for name in ("d", "dmin"))
    candidates = []
    for rounding in (np.floor, np.ceil):
        scale_level = np.clip(rounding(_ratio(scale, scale_unit)), 0, 63)
        # Keep the middle of the grid where it was.
        min_level = np.clip(np.rint(_ratio(minimum + 7.5 * (scale_level * scale_unit - scale), min_unit)), 0, 63)
        fit = scale_level * scale_unit, min_level * min_unit
        candidates.append(np.stack([subs.error(*fit, *subs.moments(*fit)), scale_level, min_level]))
    scale_level, min_level = _best(candidates)

    quants = subs.round(scale_level * scale_unit, min_level * min_unit).astype(np.uint8).T.reshape(-1, 4, 2, 32)
    blocks["qs"] = _words(quants[:, :, 0] | (quants[:, :, 1] << 4))
    scales, mins = (level.astype(np.uint8).reshape(-1, 8) for level in (scale_level, min_level))
    blocks["scales"][:, :4] = scales[:, :4] | (scales[:, 4:] >> 4 << 6)
    blocks["scales"][:, 4:8] = mins[:, :4] | (mins[:, 4:] >> 4 << 6)
    blocks["scales"][:, 8:] = (scales[:, 4:] & 15) | (mins[:, 4:] << 4)
    return blocks


def _half_at_least(values: Array) -> Array:
    """Rounded up to f16: a unit that is rounded down, above all a subnormal one, would clip its block."""
    halves = values.astype(np.float16)
    return np.where(halves < values, np.nextafter(halves, np.float16(np.inf)), halves)


def bf16(values: Array) -> Array:
    import ml_dtypes  # takes most of a second

    return values.astype(ml_dtypes.bfloat16).view(np.uint16)
