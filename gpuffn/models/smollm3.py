"""SmolLM3: Llama with no RoPE in every fourth layer."""

from dataclasses import dataclass

from gpuffn import nn
from gpuffn.io.family import Family
from gpuffn.io.shapes import Shapes
from gpuffn.models import llama
from gpuffn.models.config import FULL, SLIDING, DecoderConfig, layer_count, layer_types
from gpuffn.settings import Settings


@dataclass(frozen=True, kw_only=True)
class SmolLM3Config(DecoderConfig):
    uses_rope: tuple[bool, ...]
    """Whether each layer does."""


def smollm3_config(settings: Settings, shapes: Shapes) -> SmolLM3Config:
    settings = settings.with_defaults(
        num_key_value_heads=4, max_position_embeddings=32768, rope_theta=2e6, tie_word_embeddings=True
    )
    layers = layer_count(settings)
    if settings.get("no_rope_layers") is None:
        period = settings.integer("no_rope_layer_interval", 4)
        uses_rope = [(index + 1) % period != 0 for index in range(layers)]
    else:  # Despite its name, this has 1 for a layer with RoPE.
        uses_rope = [bool(each) for each in settings.items("no_rope_layers", int, layers)]
    has_window = bool(settings.get("use_sliding_window") and settings.get("sliding_window"))
    types = layer_types(settings, [FULL if each else SLIDING for each in uses_rope])
    config = llama.llama_config(settings.updated({"layer_types": list(types)}), shapes, has_window)
    return SmolLM3Config(**vars(config), uses_rope=tuple(uses_rope))


class SmolLM3(llama.Llama):
    config: SmolLM3Config

    def make_layer(self, index: int, rope: nn.RoPE | None) -> nn.Module:
        return super().make_layer(index, rope if self.config.uses_rope[index] else None)


FAMILIES = [Family("smollm3", smollm3_config, SmolLM3, [llama.GGUF.extended("smollm3")])]
