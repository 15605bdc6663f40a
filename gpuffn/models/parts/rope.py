"""RoPE's frequencies, under each kind of scaling and each spelling of it."""

import math
from dataclasses import dataclass

import numpy as np

from gpuffn.checks import Array
from gpuffn.errors import FileError, UnsupportedError
from gpuffn.io.settings import Settings
from gpuffn.kernels.attention import Angles, QueryGrowth
from gpuffn.models.parts.loader import Loader
from gpuffn.runtime.device import Device

_SETTINGS = {
    *("rope_type", "type", "rope_theta", "factor", "partial_rotary_factor", "rotary_size", "original", "longest"),
    *("original_max_position_embeddings", "low_freq_factor", "high_freq_factor", "short_factor", "long_factor"),
    *("attention_factor", "attn_factor", "beta_fast", "beta_slow", "truncate", "mscale", "mscale_all_dim"),
    *("llama_4_scaling_beta", "extrapolation_factor"),
    # These change nothing for text.
    *("max_position_embeddings", "finetuned", "mrope_section", "mrope_interleaved"),
}


@dataclass(frozen=True, eq=False)
class Rope:
    frequencies: list[Array]
    interleaved: bool = False
    magnitude: float = 1.0
    long_after: int | None = None
    """The sequence length above which the second set of frequencies applies, to all of the sequence."""
    query_growth: QueryGrowth = QueryGrowth()  # noqa: RUF009 (immutable)

    def allocate(self, device: Device, slots: int, capacity: int) -> Angles:
        return Angles(device, self.frequencies, capacity, self.interleaved, self.magnitude, self.query_growth)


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


def _long_factors(root: Loader, rope: Settings, length: str, pairs: int) -> Array:
    if root.is_gguf:
        return root.values(f"rope_factors_{length}.weight", pairs)
    return np.array(rope.items(f"{length}_factor", (int, float), pairs))


def read_rope(root: Loader, rope: Settings, head_size: int, default_theta: float = 1e4, scaled: bool = True) -> Rope:
    """`scaled` is False for layers that a GGUF's table of frequency divisors is not meant for."""
    rope.require_known(_SETTINGS)
    kind, theta = rope.text("rope_type"), rope.real("rope_theta", default_theta)
    share = rope.real("partial_rotary_factor", 1.0)
    size = head_size if kind == "proportional" else rope.integer("rotary_size", int(head_size * share))
    if size % 2 or size > head_size:
        raise FileError(f"{rope.origin}: RoPE must turn an even number of a head's {head_size} dimensions, got {size}")
    frequencies = theta ** (-np.arange(0, size, 2) / size)
    if scaled and root.has("rope_freqs.weight"):
        frequencies = frequencies / root.values("rope_freqs.weight", size // 2)

    sets, magnitude, long_after = [frequencies], 1.0, None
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
            sets = [frequencies / _long_factors(root, rope, length, size // 2) for length in ("short", "long")]
            magnitude = math.sqrt(1 + math.log(max(_stretch(rope), 1)) / math.log(long_after))
            magnitude = rope.real("attention_factor", magnitude)
        case _:
            raise UnsupportedError(f"{rope.origin}: the RoPE type {kind!r} is not implemented")
    if not np.isfinite(sets).all():
        raise FileError(f"{rope.origin}: RoPE's scaling factors must not be 0 or NaN")
    interleaved = root.is_gguf and root.loading.checkpoint.settings.get("rope_interleaved")
    growth = QueryGrowth(rope.real("llama_4_scaling_beta", 0, zero=True), rope.integer("original"))
    result = Rope(sets, interleaved, magnitude * rope.real("attn_factor", 1.0), long_after, growth)
    root.loading.stateful.append(result)
    return result
