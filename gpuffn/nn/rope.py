"""Rotary position embedding, with a table that a model's layers share."""

import contextvars
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from gpuffn import checks
from gpuffn.checks import Array
from gpuffn.errors import ArgumentError
from gpuffn.kernels.rope import MAX_SIZE, turns_table
from gpuffn.kernels.rotation import Angles, QueryGrowth
from gpuffn.nn.cache import CacheSpec, Group
from gpuffn.nn.module import Module
from gpuffn.nn.placeholders import Scope, Source, host_array, stored_as
from gpuffn.ops.elementwise import compute
from gpuffn.ops.rope import rope_frequencies, rotated
from gpuffn.ops.shapes import concat
from gpuffn.runtime.device import Device
from gpuffn.runtime.tensor import Tensor


def _checked_factors(sets: list[Array]) -> Array:
    factors = np.stack(sets)
    if np.isnan(factors).any() or not factors.all():
        raise ArgumentError("RoPE's scaling factors must not be 0 or NaN")
    return factors


class RoPE(Module, CacheSpec[Angles]):
    """How `PagedAttention` turns the first `size` values of each query and key. `base` and `interleaved` are `gf.rope`'s.

    For a scaled RoPE, `frequencies` has the angle of each pair at position 1, and `magnitude` multiplies the turned
    values. LongRoPE has a second row of frequencies, for all of a sequence that is longer than `long_after`.
    With `query_growth`, a pair (beta, period), a query is multiplied by 1 + beta · ln(1 + ⌊position / period⌋).
    `factor_names` are the checkpoint's tensors by which the rows of frequencies are divided.
    With `sections`, an image's tokens lie on a grid: the pairs take turns to follow the image's start, the token's row
    and its column, and these are the numbers of pairs for each.
    """

    group = Group("table")

    def __init__(
        self,
        size: int,
        base: float = 10000.0,
        *,
        interleaved: bool = False,
        frequencies: ArrayLike | None = None,
        magnitude: float = 1.0,
        long_after: int | None = None,
        query_growth: tuple[float, int] = (0.0, 1),
        factor_names: Sequence[str] = (),
        sections: Sequence[int] | None = None,
    ) -> None:
        self.size = checks.integer("size", size, 2, MAX_SIZE)
        if size % 2:
            raise ArgumentError(f"size must be even, got {size}")
        if frequencies is None:
            frequencies = rope_frequencies(size, checks.positive("base", base))
        self._frequencies = np.atleast_2d(np.array(frequencies, np.float64))
        checks.same_shape("frequencies", self._frequencies.shape, (2 if long_after else 1, size // 2))
        self.interleaved = interleaved
        self.magnitude = magnitude
        self.long_after = long_after
        self.query_growth = QueryGrowth(*query_growth)
        self.sections = None
        if sections is not None:
            checks.same_shape("sections", (len(sections),), (3,))
            self.sections = tuple(checks.integer("sections", each, 0) for each in sections)
        self.factors = None
        if factor_names:
            self.factors = stored_as(
                host_array(np.ones((len(factor_names), size // 2))),
                sources=[Source(name, (size // 2,)) for name in factor_names],
                scope=Scope.MODEL,
                combine=_checked_factors,
            )
        self._turns: Tensor | None = None

    @property
    def frequencies(self) -> Array:
        """[1, pairs], or [2, pairs] for LongRoPE."""
        return self._frequencies if self.factors is None else self._frequencies / self.factors

    def allocate(self, device: Device, context: int, dtype: str) -> Angles:
        frequencies = list(self.frequencies)
        return Angles(device, frequencies, context, self.interleaved, self.magnitude, self.query_growth, self.sections)

    def turned(self, x: Tensor, positions: Tensor) -> Tensor:
        """Turn the queries or keys of a packed batch, which are [tokens, heads, head size]."""
        if self._turns is None or self._turns.device is not x.device:
            # The table outlives the recording that first needs it.
            self._turns = contextvars.Context().run(turns_table, x.device, self.frequencies[0])
        signed = Tensor(positions.memory, positions.shape, "i32", positions.start)
        places = signed.restrided(x.shape[:2], (1, 0))
        is_partial = self.size < x.shape[-1]
        turned = rotated(x[..., : self.size] if is_partial else x, places, self._turns, self.interleaved)
        if self.magnitude != 1:
            turned = turned * self.magnitude
        return concat([turned, x[..., self.size :]], -1) if is_partial else turned

    def grown(self, queries: Tensor, positions: Tensor) -> Tensor:
        """Apply `query_growth` to the queries of a packed batch."""
        beta, period = self.query_growth
        if not beta:
            return queries
        periods = compute("query_growth", "a / b", [positions, period], "u32", "u32")
        growth = compute("query_growth", "1.0 + b * logarithm(1.0 + a)", [periods, beta])
        return queries * growth[:, None, None]
