"""A model's settings under llama.cpp's keys."""

import math
from typing import Any

import numpy as np

from gpuffn.checks import Array
from gpuffn.io.checkpoint import Checkpoint
from gpuffn.io.gguf.names import GRANITE_SETTINGS
from gpuffn.io.gguf.pooling import POOLING_TYPES, RANK
from gpuffn.kernels.kv_cache import Heads
from gpuffn.models.attention import DotProductAttention
from gpuffn.models.bert import Bert
from gpuffn.models.decoder import Decoder
from gpuffn.models.gemma3 import Gemma3Config
from gpuffn.models.gemma4 import Gemma4Config
from gpuffn.models.granite import GraniteConfig
from gpuffn.models.qwen3_5 import Qwen35Config
from gpuffn.models.rope import RopeConfig
from gpuffn.settings import Settings

Keys = dict[str, Any]
_ARCHITECTURES = {
    **dict.fromkeys(["mistral", "ministral", "mixtral"], "llama"),
    **dict.fromkeys(["gemma4_text", "gemma4_unified_text"], "gemma4"),
    **{"ministral3": "mistral3", "gemma3_text": "gemma3", "gpt_oss": "gpt-oss", "xlm-roberta": "bert"},
    **{"qwen3_moe": "qwen3moe", "qwen3_5_text": "qwen35", "qwen3_5_moe_text": "qwen35moe"},
}
_WITH_WINDOWS = ("gemma3", "gemma-embedding", "gemma4", "gpt-oss", "phi3")


def architecture_of(checkpoint: Checkpoint) -> str:
    if checkpoint.model_type == "gemma3_text" and checkpoint.settings.get("use_bidirectional_attention"):
        return "gemma-embedding"
    return _ARCHITECTURES.get(checkpoint.model_type, checkpoint.model_type)


def attention_layers(decoder: Decoder) -> list[DotProductAttention]:
    return [module for _, module in decoder.named_modules() if isinstance(module, DotProductAttention)]


def _rope(rope: RopeConfig) -> tuple[Keys, dict[str, Array]]:
    """Its keys, and the tensors that stand for scaling which has none."""
    given, size = rope.settings, 2 * len(rope.frequencies[0])
    kind, factors = (
        given.text("rope_type"),
        rope.theta ** (-np.arange(0, size, 2) / size) / np.maximum(rope.frequencies, 1e-30),
    )
    keys: Keys = {"rope.freq_base": rope.theta, "rope.dimension_count": size}
    tensors, usual_magnitude = {}, 1.0
    if kind in ("linear", "yarn"):
        factor = given.real("factor", given.integer("longest") / given.integer("original"))
        keys |= {"rope.scaling.type": kind, "rope.scaling.factor": factor}
    if kind in ("yarn", "longrope") or rope.query_growth.beta:
        keys["rope.scaling.original_context_length"] = given.integer("original")
    if kind == "yarn":
        keys |= {f"rope.scaling.yarn_{key}": given.real(key) for key in ("beta_fast", "beta_slow") if given.get(key)}
        usual_magnitude += 0.1 * math.log(max(factor, 1))
    elif kind == "longrope":
        tensors = {"rope_factors_short.weight": factors[0], "rope_factors_long.weight": factors[1]}
    elif kind in ("llama3", "proportional"):
        tensors = {"rope_freqs.weight": factors[0]}
    if not math.isclose(rope.magnitude, usual_magnitude):
        keys["rope.scaling.attn_factor"] = rope.magnitude / usual_magnitude
    if rope.query_growth.beta:
        keys["attention.temperature_scale"] = rope.query_growth.beta
    return keys, tensors


def _heads(heads: Heads, suffix: str = "") -> Keys:
    return {f"attention.{kind}_length{suffix}": heads.size for kind in ("key", "value")}


def _gemma(config: Gemma3Config, widths: list[int]) -> Keys:
    keys: Keys = {"final_logit_softcapping": config.final_logit_softcapping or 0.0}
    is_sliding = [kind == "sliding_attention" for kind in config.layer_types]
    if local := config.ropes.get("sliding_attention"):
        keys["rope.freq_base_swa"] = local.theta
    if not isinstance(config, Gemma4Config):
        period = is_sliding.index(False) + 1 if False in is_sliding else 6
        return keys | ({} if period == 6 else {"attention.sliding_window_pattern": period})
    first = config.heads[is_sliding.index(any(is_sliding))]
    return {
        **keys,
        **_heads(first, "_swa"),
        "rope.dimension_count_swa": first.size,
        "attention.head_count_kv": [heads.kv_count for heads in config.heads],
        "attention.sliding_window_pattern": is_sliding,
        "attention.shared_kv_layers": len(is_sliding) - config.first_kv_shared_layer,
        "embedding_length_per_layer_input": config.hidden_size_per_layer_input,
        "feed_forward_length": widths,
    }


def _qwen3_5(config: Qwen35Config) -> Keys:
    pairs = len(config.rope.frequencies[0])
    sections = config.rope.settings.listed("mrope_section", int) or [pairs - 2 * (pairs // 3), pairs // 3, pairs // 3]
    return {
        "ssm.conv_kernel": config.linear_conv_kernel_dim,
        "ssm.state_size": config.linear_key_head_dim,
        "ssm.group_count": config.linear_num_key_heads,
        "ssm.time_step_rank": config.linear_num_value_heads,
        "ssm.inner_size": config.linear_num_value_heads * config.linear_value_head_dim,
        "full_attention_interval": config.layer_types.index("full_attention") + 1,
        "rope.dimension_sections": [*sections, 0, 0, 0][:4],
    }


def _widths(checkpoint: Checkpoint, name: str) -> list[int]:
    """Of each layer that has this MLP."""
    names = (
        f"layers.{index}.{name}.down_proj.weight" for index in range(checkpoint.settings.integer("num_hidden_layers"))
    )
    return [checkpoint.tensors[each].shape[-1] for each in names if each in checkpoint.tensors]


def decoder_keys(checkpoint: Checkpoint, decoder: Decoder) -> tuple[Keys, dict[str, Array]]:
    config, architecture, layers = decoder.config, architecture_of(checkpoint), attention_layers(decoder)
    main = next((each for each in layers if not each.heads.window), layers[0])
    keys, tensors = _rope(main.rope.config if isinstance(config, Gemma3Config) else layers[0].rope.config)
    dense, sparse = _widths(checkpoint, "mlp"), _widths(checkpoint, "mlp.experts")
    keys |= _heads(main.heads) | {
        "block_count": len(decoder.layers),
        "context_length": decoder.max_positions,
        "embedding_length": config.hidden_size,
        "feed_forward_length": (dense or sparse)[0],
        "vocab_size": decoder.vocabulary,
        "attention.head_count": main.heads.count,
        "attention.head_count_kv": main.heads.kv_count,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
    }
    window = next((each.heads.window for each in layers if each.heads.window), 0)
    if architecture in _WITH_WINDOWS:
        keys["attention.sliding_window"] = (
            window if main.heads.causal else checkpoint.settings.integer("sliding_window")
        )
    elif window:  # llama.cpp applies none here, and up to its length none is needed
        keys["context_length"] = min(window, decoder.max_positions)
    if config.experts and sparse:
        count = next(
            each.shape[0] for name, each in checkpoint.tensors.items() if name.endswith("experts.router.weight")
        )
        keys |= {
            "expert_count": count,
            "expert_used_count": config.experts.chosen,
            "expert_feed_forward_length": sparse[0],
        }
        keys["expert_shared_feed_forward_length"] = next(iter(_widths(checkpoint, "mlp.shared_expert")), None)
    if isinstance(config, GraniteConfig):
        own = vars(config) | {"attention_multiplier": main.heads.scale}
        keys |= {key: own[name] for key, name in GRANITE_SETTINGS.items()}
    if isinstance(config, Gemma3Config):
        keys |= _gemma(config, dense)
    if isinstance(config, Qwen35Config):
        keys |= _qwen3_5(config)
    return keys, tensors


def bert_keys(bert: Bert) -> Keys:
    return {
        "block_count": len(bert.layers),
        "context_length": bert.max_positions,
        "embedding_length": bert.config.hidden_size,
        "feed_forward_length": bert.layers[0].intermediate.out_features,
        "attention.head_count": bert.config.heads.count,
        "attention.layer_norm_epsilon": bert.config.layer_norm_eps,
        "attention.causal": False,
    }


def pooling_keys(checkpoint: Checkpoint) -> Keys:
    if not (pooling := checkpoint.pooling):
        return {}
    if pooling.task == "rerank":
        return {"pooling_type": RANK, "classifier.output_labels": ["score"]}
    keys: Keys = {"pooling_type": next((number for number, mode in POOLING_TYPES.items() if mode in pooling.modes), 1)}
    for index in range(len(pooling.dense)):
        outputs, inputs = checkpoint.tensors[f"dense.{index}.weight"].shape
        keys |= {f"dense_{index + 2}_feat_in": inputs, f"dense_{index + 2}_feat_out": outputs}
    return keys


def sampling_keys(generation: Settings, names: dict[str, str]) -> Keys:
    """`names` has transformers' name for each of llama.cpp's."""
    wanted = names if generation.get("do_sample") else {"penalty_repeat": names["penalty_repeat"]}
    values = generation.with_defaults(temperature=1.0)
    given = {key: values.get(name) for key, name in wanted.items() if values.get(name) is not None}
    return {
        f"general.sampling.{key}": np.int32(value) if key == "top_k" else float(value) for key, value in given.items()
    }
