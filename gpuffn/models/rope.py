"""RoPE's frequencies, under each kind of scaling and each spelling of it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from gpuffn import nn
from gpuffn.checks import Array
from gpuffn.errors import FileError, UnsupportedError
from gpuffn.io.shapes import Shapes
from gpuffn.ops.rope import rope_frequencies
from gpuffn.settings import Settings

# A GGUF holds some kinds of scaling as tensors, by which the plain frequencies are divided.
FACTORS = "rope_freqs.weight"
LONG_ROPE_FACTORS = ("rope_factors_short.weight", "rope_factors_long.weight")
_SETTINGS = {
    *("rope_type", "type", "rope_theta", "factor", "partial_rotary_factor", "rotary_size", "original", "longest"),
    *("original_max_position_embeddings", "low_freq_factor", "high_freq_factor", "short_factor", "long_factor"),
    *("attention_factor", "attn_factor", "beta_fast", "beta_slow", "truncate", "mscale", "mscale_all_dim"),
    *("llama_4_scaling_beta", "extrapolation_factor"),
    # These change nothing for text.
    *("max_position_embeddings", "finetuned", "mrope_section", "mrope_interleaved"),
}


@dataclass(frozen=True, eq=False, kw_only=True)
class RopeConfig:
    size: int
    """The number of a head's values that are turned."""
    theta: float
    frequencies: Array = field(compare=False)
    """[1, pairs], or LongRoPE's short and long ones."""
    factor_names: tuple[str, ...] = field(compare=False)
    """The tensors by which those have yet to be divided."""
    scaled_by_keys: Array | None
    """The logarithms of the frequencies, for the kinds of scaling that a GGUF holds as keys."""
    interleaved: bool = field(compare=False)
    magnitude: float
    long_after: int | None
    query_growth: float
    sections: tuple[int, ...] | None
    """As `nn.RoPE` has them, for a model whose images lie on a grid."""
    settings: Settings = field(compare=False)
    """What it was read from."""

    def build(self) -> nn.RoPE:
        return nn.RoPE(
            self.size,
            interleaved=self.interleaved,
            frequencies=self.frequencies,
            magnitude=self.magnitude,
            long_after=self.long_after,
            query_growth=(self.query_growth, self.settings.integer("original")),
            factor_names=self.factor_names,
            sections=self.sections,
        )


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
    low = rope.real("low_freq_factor")
    high = rope.real("high_freq_factor")
    kept = np.clip((turns - low) / max(high - low, 1e-9), 0, 1)
    scaled: Array = frequencies * (kept + (1 - kept) / rope.real("factor"))
    return scaled


def _stretch(rope: Settings) -> float:
    return rope.real("factor", rope.integer("longest") / rope.integer("original"))


def _yarn(frequencies: Array, rope: Settings, theta: float) -> Array:
    rope.require("extrapolation_factor", 1)
    pairs = len(frequencies)

    def pair_that_makes(turns: float) -> float:
        """The pair that turns so often over the original length."""
        return pairs * math.log(rope.integer("original") / (turns * 2 * math.pi)) / max(math.log(theta), 1e-9)

    low = pair_that_makes(rope.real("beta_fast", 32))
    high = pair_that_makes(rope.real("beta_slow", 1))
    if rope.get("truncate", True):
        low = math.floor(low)
        high = math.ceil(high)
    low = max(low, 0)
    high = min(high, 2 * pairs - 1)
    stretched = np.clip((np.arange(pairs) - low) / (high - low or 0.001), 0, 1)
    scaled: Array = frequencies * (1 - stretched + stretched / _stretch(rope))
    return scaled


def _scaled(frequencies: Array, rope: Settings, theta: float, factors_are_tensors: bool) -> list[Array]:
    pairs = len(frequencies)
    match rope.text("rope_type"):
        case "default":
            return [frequencies]
        case "linear":
            return [frequencies / rope.real("factor")]
        case "llama3":
            return [_llama3(frequencies, rope)]
        case "proportional":
            is_turned = np.arange(pairs) < rope.real("partial_rotary_factor", 1.0) * 2 * pairs // 2
            return [np.where(is_turned, frequencies / rope.real("factor", 1.0), 0)]
        case "yarn":
            return [_yarn(frequencies, rope, theta)]
        case "longrope" if factors_are_tensors:
            return [frequencies, frequencies]
        case "longrope":
            factors = np.array([rope.items(key, (int, float), pairs) for key in ("short_factor", "long_factor")])
            if not factors.all():
                raise FileError(f"{rope.origin}: RoPE's scaling factors must not be 0 or NaN")
            return list(frequencies / factors)
        case kind:
            raise UnsupportedError(f"{rope.origin}: the RoPE type {kind!r} is not implemented")


def _magnitude(rope: Settings) -> float:
    kind = rope.text("rope_type")
    if kind not in ("yarn", "longrope"):
        return 1.0
    log_stretch = math.log(max(_stretch(rope), 1))
    if kind == "longrope":
        usual = math.sqrt(1 + log_stretch / math.log(rope.integer("original", minimum=2)))
    else:
        growth = 0.1 * log_stretch
        turned = rope.real("mscale", 0, zero=True)
        whole = rope.real("mscale_all_dim", 0, zero=True)
        usual = (1 + turned * growth) / (1 + whole * growth) if turned and whole else 1 + growth
    return rope.real("attention_factor", usual)


def _sections(rope: Settings, default: Sequence[int]) -> tuple[int, ...]:
    sections = rope.listed("mrope_section", int) or default
    # A GGUF has a fourth section, which is empty.
    if len(sections) < 3 or any(sections[3:]) or min(sections) < 0:
        raise FileError(f"{rope.origin}: mrope_section must be three numbers of pairs, got {sections!r:.60}")
    return tuple(sections[:3])


def read_rope(
    settings: Settings,
    shapes: Shapes,
    head_size: int,
    rope: Settings | None = None,
    *,
    default_theta: float = 1e4,
    interleaved: bool = False,
    default_sections: Sequence[int] | None = None,
) -> RopeConfig:
    """`rope` is what `rope_settings` gives, for a family that has several or must correct it.

    Only a family that gives `default_sections` puts an image's tokens on a grid.
    """
    rope = rope or rope_settings(settings)
    rope.require_known(_SETTINGS)
    kind = rope.text("rope_type")
    theta = rope.real("rope_theta", default_theta)
    share = rope.real("partial_rotary_factor", 1.0)
    size = head_size if kind == "proportional" else rope.integer("rotary_size", int(head_size * share))
    if size % 2 or size > head_size:
        raise FileError(f"{rope.origin}: RoPE must turn an even number of a head's {head_size} dimensions, got {size}")
    frequencies = np.array(_scaled(rope_frequencies(size, theta), rope, theta, shapes.is_gguf))
    factor_names: tuple[str, ...] = (FACTORS,) if shapes.has(FACTORS) else ()
    if kind == "longrope" and shapes.is_gguf:
        factor_names = LONG_ROPE_FACTORS
    return RopeConfig(
        size=size,
        theta=theta,
        frequencies=frequencies,
        factor_names=factor_names,
        scaled_by_keys=np.log(frequencies[0]) if kind in ("linear", "yarn") else None,
        interleaved=interleaved,
        magnitude=_magnitude(rope) * rope.real("attn_factor", 1.0),
        long_after=rope.integer("original", minimum=2) if kind == "longrope" else None,
        query_growth=rope.real("llama_4_scaling_beta", 0, zero=True),
        sections=_sections(rope, default_sections) if default_sections else None,
        settings=rope,
    )
