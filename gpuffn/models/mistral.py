"""Mistral and Ministral, which are Llama with a sliding window in all their layers or in some, and Mixtral."""

from gpuffn.io.experts import stacked_experts
from gpuffn.io.family import Family
from gpuffn.io.shapes import Shapes
from gpuffn.io.tensors import Tensors, renamed
from gpuffn.models import llama
from gpuffn.models.config import DecoderConfig
from gpuffn.models.decoder_gguf import has_experts, has_token, with_experts
from gpuffn.models.experts import ExpertsConfig, read_experts
from gpuffn.settings import Settings

_MIXTRAL_NAMES = {
    r"\.block_sparse_moe\.": ".mlp.",
    r"\.w1\.weight$": ".gate_proj.weight",
    r"\.w3\.weight$": ".up_proj.weight",
    r"\.w2\.weight$": ".down_proj.weight",
}


def mistral_config(settings: Settings, shapes: Shapes, experts: ExpertsConfig | None = None) -> DecoderConfig:
    settings = settings.with_defaults(sliding_window=4096, num_key_value_heads=8, max_position_embeddings=131072)
    return llama.llama_config(settings, shapes, window=settings.get("sliding_window") is not None, experts=experts)


def ministral3_config(settings: Settings, shapes: Shapes) -> DecoderConfig:
    return mistral_config(settings.with_defaults(sliding_window=None, head_dim=128, rms_norm_eps=1e-5), shapes)


def mixtral_config(settings: Settings, shapes: Shapes) -> DecoderConfig:
    settings = settings.with_defaults(sliding_window=None, rms_norm_eps=1e-5, rope_theta=1e6)
    return mistral_config(settings, shapes, read_experts(shapes, settings.integer("num_experts_per_tok", 2)))


def _convert_mixtral(tensors: Tensors, settings: Settings) -> Tensors:
    return stacked_experts(renamed(tensors, _MIXTRAL_NAMES))


def _convert_mixtral_gguf(tensors: Tensors) -> Tensors:
    """The first GGUFs of Mixtral have a tensor for each expert, such as blk.0.ffn_gate.3.weight."""
    return stacked_experts(renamed(tensors, {r"\.mlp\.(\w+_proj\.[0-9]+\.weight)$": r".mlp.experts.\1"}))


_MINISTRAL3_GGUF = llama.GGUF.extended("mistral3", is_multimodal=has_token("[IMG]"))
_MIXTRAL_GGUF = with_experts(llama.GGUF, "llama", claims=has_experts, convert=_convert_mixtral_gguf)
FAMILIES = [
    Family("mistral", mistral_config, llama.Llama, [llama.GGUF]),
    Family("ministral", mistral_config, llama.Llama, [llama.GGUF]),
    Family("ministral3", ministral3_config, llama.Llama, [_MINISTRAL3_GGUF, llama.GGUF]),
    Family("mixtral", mixtral_config, llama.Llama, [_MIXTRAL_GGUF], convert=_convert_mixtral),
]
