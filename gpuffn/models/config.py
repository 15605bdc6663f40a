"""The settings that all decoders have, and readers of those that most have."""

from dataclasses import dataclass, field
from typing import Any

from gpuffn.errors import FileError
from gpuffn.io.gguf.names import MAX_LAYERS
from gpuffn.kernels.kv_cache import MAX_HEAD_SIZE, Heads
from gpuffn.settings import Settings

_ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu", "gelu_new": "gelu"}


@dataclass(frozen=True)
class ExpertsConfig:
    chosen: int
    """For each token."""
    renormalize: bool = True
    """The chosen experts' weights add up to 1. Otherwise those of all the experts do."""
    clamped_swiglu: tuple[float, float] | None = None
    """The alpha and the limit of gpt-oss's activation."""


@dataclass(frozen=True)
class DecoderConfig:
    origin: str
    """The file that it was read from, for messages."""
    hidden_size: int
    hidden_act: str
    rms_norm_eps: float
    norm_offset: float
    """A norm multiplies by this plus its stored weight."""
    max_position_embeddings: int
    tie_word_embeddings: bool
    final_logit_softcapping: float | None
    experts: ExpertsConfig | None = field(default=None, kw_only=True)


def common_fields(settings: Settings, hidden_act: str | None = None, norms_from_one: bool = False) -> dict[str, Any]:
    """Those of `DecoderConfig`. With `norms_from_one`, the architecture's norms multiply by 1 + weight."""
    return {
        "origin": settings.origin,
        "hidden_size": settings.integer("hidden_size"),
        "hidden_act": hidden_act or activation(settings, "hidden_act", "silu"),
        "rms_norm_eps": settings.real("rms_norm_eps", 1e-6, zero=True),
        "norm_offset": float(norms_from_one and not settings.get("norms_include_one")),
        "max_position_embeddings": settings.integer("max_position_embeddings"),
        "tie_word_embeddings": bool(settings.get("tie_word_embeddings")),
        "final_logit_softcapping": settings.real("final_logit_softcapping", 0, zero=True) or None,
    }


def activation(settings: Settings, key: str, default: str) -> str:
    settings.require(key, *_ACTIVATIONS)
    return _ACTIVATIONS[settings.get(key, default)]


def read_heads(settings: Settings, sliding: bool = False, scale: float | None = None) -> Heads:
    count = settings.integer("num_attention_heads")
    kv_count = settings.integer("num_key_value_heads", count)
    size = settings.integer("head_dim", settings.integer("hidden_size") // count, 4, MAX_HEAD_SIZE)
    if count % kv_count or size % 2:
        raise FileError(
            f"{settings.origin}: the key and value heads must divide the heads, and a head's size be even, "
            f"got {kv_count}, {count} and {size}"
        )
    return Heads(count, kv_count, size, scale or size**-0.5, settings.integer("sliding_window") if sliding else None)


def read_experts(settings: Settings, usually_chosen: int) -> ExpertsConfig:
    return ExpertsConfig(settings.integer("num_experts_per_tok", usually_chosen))


def layer_count(settings: Settings) -> int:
    return settings.integer("num_hidden_layers", maximum=MAX_LAYERS)


def layer_types(settings: Settings, default: list[str], other: str = "sliding_attention") -> tuple[str, ...]:
    """Each layer's type, which is "full_attention" or `other`."""
    if settings.get("layer_types") is None:
        return tuple(default)
    types = settings.items("layer_types", str, layer_count(settings))
    for kind in types:
        settings.updated({"layer_types": kind}).require("layer_types", "full_attention", other)
    return tuple(types)


def every(period: int, layers: int, other: str = "sliding_attention") -> list[str]:
    """Full attention in every `period`th layer."""
    return [other if (index + 1) % period else "full_attention" for index in range(layers)]
