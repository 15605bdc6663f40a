"""RoPE's frequencies, under each kind of scaling and each spelling of it."""

import functools
import math
from dataclasses import dataclass

import numpy as np

from gpuffn.checks import Array
from gpuffn.errors import FileError, UnsupportedError
from gpuffn.io.loader import Loader
from gpuffn.kernels.rope import turns_table
from gpuffn.kernels.rotation import Angles, QueryGrowth
from gpuffn.models.cache import CacheSpec, Group
from gpuffn.runtime.device import Device
from gpuffn.runtime.tensor import Tensor
from gpuffn.settings import Settings

_SETTINGS = {
    *("rope_type", "type", "rope_theta", "factor", "partial_rotary_factor", "rotary_size", "original", "longest"),
    *("original_max_position_embeddings", "low_freq_factor", "high_freq_factor", "short_factor", "long_factor"),
    *("attention_factor", "attn_factor", "beta_fast", "beta_slow", "truncate", "mscale", "mscale_all_dim"),
    *("llama_4_scaling_beta", "extrapolation_factor"),
    # These change nothing for text.
    *("max_position_embeddings", "finetuned", "mrope_section", "mrope_interleaved"),
}


@dataclass(frozen=True, eq=False)
class RopeConfig:
    frequencies: tuple[Array, ...]
    """One set, or LongRoPE's short and long ones."""
    interleaved: bool
    magnitude: float
    long_after: int | None
    """The sequence length above which the second set of frequencies applies, to all of the sequence."""
    query_growth: QueryGrowth
    factor_tensors: tuple[str, ...]
    """For each set, the tensor that it has yet to be divided by, if the factors are not settings."""
    theta: float
    settings: Settings
    """What it was read from."""


class Rope(CacheSpec[Angles]):
    """The table of rotations, which layers share. `scaled` is False where a tensor rope_freqs is for other layers."""

    group = Group("table")

    def __init__(self, config: RopeConfig, weights: Loader, scaled: bool = True) -> None:
        sets, pairs = list(config.frequencies), len(config.frequencies[0])
        if scaled and weights.has("rope_freqs.weight"):
            sets = [each / weights.values("rope_freqs.weight", pairs) for each in sets]
        for index, name in enumerate(config.factor_tensors):
            sets[index] = sets[index] / weights.values(name, pairs)
        if not np.isfinite(sets).all():
            raise FileError(f"{config.settings.origin}: RoPE's scaling factors must not be 0 or NaN")
        self.config, self.frequencies, self.long_after = config, sets, config.long_after
        self._device = weights.device

    @functools.cached_property
    def turns(self) -> Tensor:
        """For a packed batch."""
        return turns_table(self._device, self.frequencies[0])

    def allocate(self, device: Device, context: int, dtype: str) -> Angles:
        config = self.config
        return Angles(device, self.frequencies, context, config.interleaved, config.magnitude, config.query_growth)


def rope_settings(config: Settings, layer_type: str | None = None) -> Settings:
    """Old configs have rope_theta and rope_scaling at the top; new ones have rope_parameters, perhaps by layer type."""
    parameters = config.section("rope_parameters")
    if layer_type:
        parameters.require_known(("full_attention", "sliding_attention"))
        parameters = parameters.section(layer_type)
    if layer_type == "sliding_attention":
        values = {"rope_theta": config.get("rope_local_base_freq"), **parameters.values}
    else:
        values = {key: config.get(key) for key in ("rope_theta", "partial_rotary_factor")}
        values |= {**parameters.values, **config.section("rope_scaling").values}
    longest = config.get("max_position_embeddings")
    original = config.get("original_max_position_embeddings") or values.get("original_max_position_embeddings")
    kind = values.get("rope_type") or values.get("type") or "default"
    return Settings(config.origin, values | {"rope_type": kind, "original": original or longest, "longest": longest})


def _llama3(frequencies: Array, rope: Settings) -> Array:
    turns = rope.integer("original") * frequencies / (2 * math.pi)
    low, high = rope.real("low_freq_factor"), rope.real("high_freq_factor")
    kept = np.clip((turns - low) / max(high - low, 1e-9), 0, 1)
    scaled: Array = frequencies * (kept + (1 - kept) / rope.real("factor"))
    return scaled


def _stretch(rope: Settings) -> float:
    return rope.real("factor", rope.integer("longest") / rope.integer("original"))


def _yarn(frequencies: Array, rope: Settings, theta: float) -> tuple[Array, float]:
    rope.require("extrapolation_factor", 1)
    pairs, factor = len(frequencies), _stretch(rope)
    low, high = (
        pairs * math.log(rope.integer("original") / (turns * 2 * math.pi)) / max(math.log(theta), 1e-9)
        for turns in (rope.real("beta_fast", 32), rope.real("beta_slow", 1))
    )
    if rope.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * pairs - 1)
    stretched = np.clip((np.arange(pairs) - low) / (high - low or 0.001), 0, 1)
    growth = 0.1 * math.log(max(factor, 1))
    rotated, whole = (rope.real(key, 0, zero=True) for key in ("mscale", "mscale_all_dim"))
    magnitude = (1 + rotated * growth) / (1 + whole * growth) if rotated and whole else 1 + growth
    return frequencies * (1 - stretched + stretched / factor), magnitude


def read_rope(
    settings: Settings, head_size: int, rope: Settings | None = None, default_theta: float = 1e4
) -> RopeConfig:
    """`rope` is what `rope_settings` gives, for an architecture that has several or must correct it."""
    rope = rope or rope_settings(settings)
    rope.require_known(_SETTINGS)
    kind, theta = rope.text("rope_type"), rope.real("rope_theta", default_theta)
    share = rope.real("partial_rotary_factor", 1.0)
    size = head_size if kind == "proportional" else rope.integer("rotary_size", int(head_size * share))
    if size % 2 or size > head_size:
        raise FileError(f"{rope.origin}: RoPE must turn an even number of a head's {head_size} dimensions, got {size}")
    frequencies = theta ** (-np.arange(0, size, 2) / size)

    sets, magnitude, long_after = [frequencies], 1.0, None
    factor_tensors: tuple[str, ...] = ()
    match kind:
        case "default":
            pass
        case "linear":
            sets = [frequencies / rope.real("factor")]
        case "llama3":
            sets = [_llama3(frequencies, rope)]
        case "proportional":
            sets = [np.where(np.arange(size // 2) < share * size // 2, frequencies / rope.real("factor", 1.0), 0)]
        case "yarn":
            sets[0], magnitude = _yarn(frequencies, rope, theta)
            magnitude = rope.real("attention_factor", magnitude)
        case "longrope":
            long_after = rope.integer("original", minimum=2)
            if settings.get("rope_factors_are_tensors"):
                sets, factor_tensors = [frequencies] * 2, ("rope_factors_short.weight", "rope_factors_long.weight")
            else:
                factors = (rope.items(key, (int, float), size // 2) for key in ("short_factor", "long_factor"))
                sets = [frequencies / np.array(each) for each in factors]
            magnitude = math.sqrt(1 + math.log(max(_stretch(rope), 1)) / math.log(long_after))
            magnitude = rope.real("attention_factor", magnitude)
        case _:
            raise UnsupportedError(f"{rope.origin}: the RoPE type {kind!r} is not implemented")
    magnitude *= rope.real("attn_factor", 1.0)
    interleaved = bool(settings.get("rope_interleaved"))
    growth = QueryGrowth(rope.real("llama_4_scaling_beta", 0, zero=True), rope.integer("original"))
    return RopeConfig(tuple(sets), interleaved, magnitude, long_after, growth, factor_tensors, theta, rope)
