"""The architectures, by transformers' `model_type`. Each is a reader of its config, and a module."""

from collections.abc import Callable
from typing import Any

from gpuffn.errors import UnsupportedError
from gpuffn.io.checkpoint import Checkpoint
from gpuffn.io.loader import Loader
from gpuffn.models import bert, gemma3, gemma4, gpt_oss, granite, llama, mistral, phi3, qwen, qwen3_5, smollm3
from gpuffn.models.config import DecoderConfig
from gpuffn.models.decoder import Decoder
from gpuffn.models.layers import Rows
from gpuffn.models.lora import linears
from gpuffn.models.pooled import Pooled
from gpuffn.settings import Settings

DECODERS: dict[str, tuple[Callable[[Settings], DecoderConfig], Callable[[Any, Loader], Decoder]]] = {
    "llama": (llama.llama_config, llama.Llama),
    "mistral": (mistral.mistral_config, llama.Llama),
    "ministral": (mistral.mistral_config, llama.Llama),
    "ministral3": (mistral.ministral3_config, llama.Llama),
    "mixtral": (mistral.mixtral_config, mistral.Mixtral),
    "qwen2": (qwen.qwen2_config, llama.Llama),
    "qwen3": (qwen.qwen3_config, qwen.Qwen3),
    "qwen3_moe": (qwen.qwen3_moe_config, qwen.Qwen3),
    "phi3": (phi3.phi3_config, phi3.Phi3),
    "gemma3_text": (gemma3.gemma3_config, gemma3.Gemma3),
    "gemma4_text": (gemma4.gemma4_config, gemma4.Gemma4),
    "gemma4_unified_text": (gemma4.gemma4_unified_config, gemma4.Gemma4),
    "qwen3_5_text": (qwen3_5.qwen3_5_config, qwen3_5.Qwen35),
    "qwen3_5_moe_text": (qwen3_5.qwen3_5_moe_config, qwen3_5.Qwen35),
    "granite": (granite.granite_config, granite.Granite),
    "granitemoe": (granite.granite_moe_config, granite.Granite),
    "gpt_oss": (gpt_oss.gpt_oss_config, gpt_oss.GptOss),
    "smollm3": (smollm3.smollm3_config, smollm3.SmolLM3),
}
ENCODERS = {"bert": (bert.bert_config, bert.Bert), "xlm-roberta": (bert.bert_config, bert.Bert)}


def generates(checkpoint: Checkpoint) -> bool:
    return checkpoint.model_type not in ENCODERS and not checkpoint.pooling


def _decoder(weights: Loader) -> Decoder:
    checkpoint = weights.checkpoint
    if checkpoint.model_type not in DECODERS:
        raise UnsupportedError(
            f"{checkpoint.name}: the architecture {checkpoint.model_type!r} is not supported; "
            f"these are: {', '.join([*DECODERS, *ENCODERS])}"
        )
    checkpoint.settings.require("is_causal", True)
    read_config, model = DECODERS[checkpoint.model_type]
    decoder, sources = model(read_config(checkpoint.settings), weights), weights.sources()
    for layer in linears(decoder):
        stored = [each for part in layer.parts for each in sources[part]]
        names = ["lm_head" if layer is decoder.lm_head else each.role.removesuffix(".weight") for each in stored]
        layer.sources = tuple(
            Rows(name, each.first_row, each.shape[0]) for name, each in zip(names, stored, strict=True)
        )
    return decoder


def build_decoder(weights: Loader, progress: bool = False) -> Decoder:
    weights.checkpoint.settings.require("use_bidirectional_attention", False, "vision")
    decoder = _decoder(weights)
    weights.upload(progress)
    return decoder


def build_pooled(weights: Loader, progress: bool = False) -> Pooled:
    if lora := weights.checkpoint.lora:
        raise UnsupportedError(f"{lora.name}: a LoRA on a model that embeds or reranks is not implemented")
    if weights.checkpoint.model_type in ENCODERS:
        read_config, model = ENCODERS[weights.checkpoint.model_type]
        pooled = Pooled(model(read_config(weights.checkpoint.settings), weights), weights)
    else:
        pooled = Pooled(_decoder(weights), weights)
    weights.upload(progress)
    return pooled
