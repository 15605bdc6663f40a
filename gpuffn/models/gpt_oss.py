"""gpt-oss: windows in every other layer, a sink for each head, and experts with biases and a clamped SwiGLU."""

from dataclasses import replace

from gpuffn.io.loader import Loader
from gpuffn.kernels.kv_cache import Heads
from gpuffn.models.attention import DotProductAttention
from gpuffn.models.config import DecoderConfig, every, layer_count, layer_types, read_experts
from gpuffn.models.experts import Experts
from gpuffn.models.llama import Attention, Llama, LlamaConfig, llama_config
from gpuffn.models.rope import Rope
from gpuffn.nn.module import Parameter
from gpuffn.settings import Settings

_DEFAULTS = {"head_dim": 64, "num_key_value_heads": 8, "sliding_window": 128, "rms_norm_eps": 1e-5}
_DEFAULTS |= {"max_position_embeddings": 131072, "rope_theta": 150000}
_YARN = {"rope_type": "yarn", "factor": 32, "truncate": False, "original_max_position_embeddings": 4096}


def gpt_oss_config(settings: Settings) -> LlamaConfig:
    settings = settings.with_defaults(**_DEFAULTS)
    if not (settings.get("rope_parameters") or settings.get("rope_scaling")):
        settings = settings.updated({"rope_parameters": _YARN})
    settings = settings.updated({"layer_types": list(layer_types(settings, every(2, layer_count(settings))))})
    swiglu = settings.real("swiglu_alpha", 1.702), settings.real("swiglu_limit", 7.0)
    return replace(
        llama_config(settings, window=True), experts=replace(read_experts(settings, 4), clamped_swiglu=swiglu)
    )


class GptOssAttention(Attention):
    def __init__(self, config: DecoderConfig, weights: Loader, heads: Heads, rope: Rope) -> None:
        super().__init__(config, weights, heads, rope)
        sinks = Parameter(weights.values("sinks", heads.count), device=weights.device)
        self.attention = DotProductAttention(heads, rope, sinks=sinks)


class GptOss(Llama):
    attention_class, mlp_class = GptOssAttention, Experts
