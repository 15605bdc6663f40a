"""SmolLM3: Llama with no RoPE in every fourth layer."""

from dataclasses import dataclass, replace

from gpuffn.io.loader import Loader
from gpuffn.models.config import layer_count, layer_types
from gpuffn.models.llama import Llama, LlamaConfig, llama_config
from gpuffn.models.rope import Rope
from gpuffn.settings import Settings


@dataclass(frozen=True)
class SmolLM3Config(LlamaConfig):
    uses_rope: tuple[bool, ...]
    """For each layer."""


def smollm3_config(settings: Settings) -> SmolLM3Config:
    settings = settings.with_defaults(
        num_key_value_heads=4, max_position_embeddings=32768, rope_theta=2e6, tie_word_embeddings=True
    )
    layers, period = layer_count(settings), settings.integer("no_rope_layer_interval", 4)
    listed = settings.get("no_rope_layers", [(index + 1) % period for index in range(layers)])
    uses_rope = tuple(map(bool, settings.updated({"no_rope_layers": listed}).items("no_rope_layers", int, layers)))
    window = bool(settings.get("use_sliding_window") and settings.get("sliding_window"))
    types = layer_types(settings, ["full_attention" if each else "sliding_attention" for each in uses_rope])
    return SmolLM3Config(
        **vars(llama_config(settings.updated({"layer_types": list(types)}), window)), uses_rope=uses_rope
    )


class SmolLM3(Llama):
    def __init__(self, config: SmolLM3Config, weights: Loader) -> None:
        super().__init__(config, weights)
        still = replace(config.rope, frequencies=(0 * config.rope.frequencies[0],), magnitude=1.0, factor_tensors=())
        no_rope = Rope(still, weights, scaled=False)
        for layer, uses_rope in zip(self.layers, config.uses_rope, strict=True):
            if not uses_rope:
                layer.self_attn.attention.rope = no_rope
