"""What the GGUF tables of Llama and its relatives share."""

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from gpuffn.checks import Array
from gpuffn.errors import UnsupportedError
from gpuffn.io.experts import stacked_experts
from gpuffn.io.gguf_table import NEUTRAL_KEYS, GGUFTable, Keys, Rule
from gpuffn.models.config import DecoderConfig
from gpuffn.models.rope import FACTORS, LONG_ROPE_FACTORS
from gpuffn.ops.rope import rope_frequencies
from gpuffn.settings import Settings

_ROPE_KEYS = {
    "rope.freq_base": "rope_theta",
    "rope.dimension_count": "rotary_size",
    "rope.scale_linear": "factor",
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.attn_factor": "attn_factor",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
    "rope.scaling.yarn_log_multiplier": "mscale_all_dim",
    "rope.scaling.mscale": "mscale",
    "attention.temperature_scale": "llama_4_scaling_beta",
}
_OTHER_ROPE_KEYS = {
    *("rope.scaling.type", "rope.scaling.yarn_attn_factor", "rope.freq_base_swa", "rope.dimension_count_swa"),
    *("rope.scaling.finetuned", "rope.dimension_sections", "rope.mrope_section", "rope.mrope_interleaved"),
}


def _read_attention(own: Settings, tensors: Collection[str], settings: Mapping[str, Any]) -> Keys:
    count = own.integer("attention.head_count")
    size = own.get("attention.key_length", own.integer("embedding_length") // count)
    own.require("attention.value_length", size)
    return {
        "num_attention_heads": count,
        "num_key_value_heads": own.get("attention.head_count_kv", count),
        "head_dim": size,
        "sliding_window": own.integer("attention.sliding_window", 0, 0) or None,
        "final_logit_softcapping": own.get("final_logit_softcapping"),
    }


def _write_attention(config: DecoderConfig) -> Keys:
    heads = config.full_heads
    longest = config.max_position_embeddings
    return {
        "attention.head_count": heads.count,
        "attention.head_count_kv": heads.kv_count,
        "attention.key_length": heads.size,
        "attention.value_length": heads.size,
        # llama.cpp applies no window to most architectures, and up to a window's length none is needed.
        "context_length": min(config.window or longest, longest),
    }


def _write_window(config: DecoderConfig) -> Keys:
    return {"attention.sliding_window": config.window or 0, "context_length": config.max_position_embeddings}


WINDOW = Rule(write=_write_window)
"""For an architecture whose files keep their sliding window."""


def _yarn_multiplier(own: Settings) -> float:
    """The converter writes two settings under this key: transformers' whole magnitude, and vLLM's multiplier of it."""
    key = "rope.scaling.yarn_attn_factor"
    value = own.real(key, 1.0)
    if value <= 1:  # No magnitude is less than 1.
        return value
    if not math.isclose(value, 1 + 0.1 * math.log(own.real("rope.scaling.factor")), rel_tol=1e-3):
        raise UnsupportedError(f"{own.origin}: {key} = {value:g} may be RoPE's magnitude or a multiplier of it")
    return 1.0


def _read_rope(own: Settings, tensors: Collection[str], settings: Mapping[str, Any]) -> Keys:
    others = (key for key in own.values if not key.startswith("rope."))
    own.require_known({*_ROPE_KEYS, *_OTHER_ROPE_KEYS, *NEUTRAL_KEYS, *others})
    rope = {"mscale": 1.0} | {setting: own.values[key] for key, setting in _ROPE_KEYS.items() if key in own.values}
    kind = own.get("rope.scaling.type", "linear")
    if LONG_ROPE_FACTORS[1] in tensors:
        kind = "longrope"
        rope["attention_factor"] = 1.0  # The file's attn_factor is all of the magnitude.
    elif kind == "none" or (kind == "linear" and not rope.get("factor")):
        kind = "default"
    elif kind == "yarn":
        rope["attn_factor"] = own.real("rope.scaling.attn_factor", 1.0) * _yarn_multiplier(own)
    return {"rope_parameters": rope | {"rope_type": kind}}


def _write_rope(config: DecoderConfig) -> Keys:
    """A scaling that has no keys becomes tensors, by which the plain frequencies are divided."""
    rope = config.rope
    given = rope.settings
    kind = given.text("rope_type")
    factors = rope_frequencies(rope.size, rope.theta) / np.maximum(rope.frequencies, 1e-30)
    keys: Keys = {"rope.freq_base": rope.theta, "rope.dimension_count": rope.size}
    usual_magnitude = 1.0
    if kind in ("linear", "yarn"):
        keys["rope.scaling.type"] = kind
        keys["rope.scaling.factor"] = given.real("factor", given.integer("longest") / given.integer("original"))
    if kind in ("yarn", "longrope") or rope.query_growth:
        keys["rope.scaling.original_context_length"] = given.integer("original")
    if kind == "yarn":
        keys |= {f"rope.scaling.yarn_{key}": given.real(key) for key in ("beta_fast", "beta_slow") if given.get(key)}
        usual_magnitude += 0.1 * math.log(max(keys["rope.scaling.factor"], 1))
    elif kind == "longrope":
        keys |= dict(zip(LONG_ROPE_FACTORS, factors, strict=True))
    elif kind in ("llama3", "proportional"):
        keys[FACTORS] = factors[0]
    if not math.isclose(rope.magnitude, usual_magnitude):
        keys["rope.scaling.attn_factor"] = rope.magnitude / usual_magnitude
    if rope.query_growth:
        keys["attention.temperature_scale"] = rope.query_growth
    return keys


DECODER = GGUFTable(
    architecture="",
    keys={
        "block_count": "num_hidden_layers",
        "context_length": "max_position_embeddings",
        "embedding_length": "hidden_size",
        "feed_forward_length": "intermediate_size",
        "vocab_size": "vocab_size",
        "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    },
    tensors={
        "token_embd": "embed_tokens",
        "output_norm": "norm",
        "output": "lm_head",
        "blk.N.attn_norm": "layers.N.input_layernorm",
        "blk.N.attn_q": "layers.N.self_attn.q_proj",
        "blk.N.attn_k": "layers.N.self_attn.k_proj",
        "blk.N.attn_v": "layers.N.self_attn.v_proj",
        "blk.N.attn_output": "layers.N.self_attn.o_proj",
        "blk.N.attn_q_norm": "layers.N.self_attn.q_norm",
        "blk.N.attn_k_norm": "layers.N.self_attn.k_norm",
        "blk.N.post_attention_norm": "layers.N.post_attention_layernorm",
        "blk.N.ffn_norm": "layers.N.post_attention_layernorm",
        "blk.N.ffn_gate": "layers.N.mlp.gate_proj",
        "blk.N.ffn_up": "layers.N.mlp.up_proj",
        "blk.N.ffn_down": "layers.N.mlp.down_proj",
    },
    rules=[Rule(_read_attention, _write_attention), Rule(_read_rope, _write_rope)],
    ruled_keys=["rope.scaling.type", *_ROPE_KEYS],
)
"""A family makes its own table from this one, with `extended`."""


def interleaved_heads(name: str, shape: tuple[int, ...], config: DecoderConfig) -> tuple[Array | None, None]:
    """The `orders` in which RoPE turns neighbouring rows of Q and K, and not one from each half of a head."""
    if ".q_proj." not in name and ".k_proj." not in name:
        return None, None
    halves = np.arange(shape[0]).reshape(-1, 2, config.full_heads.size // 2)
    return halves.transpose(0, 2, 1).ravel(), None


def _read_experts(own: Settings, tensors: Collection[str], settings: Mapping[str, Any]) -> Keys:
    chosen = own.get("expert_used_count")
    return {"num_experts_per_tok": chosen, "norm_topk_prob": True}


def _write_experts(config: DecoderConfig) -> Keys:
    experts = config.experts
    if not experts:
        return {}
    return {
        "expert_count": experts.count,
        "expert_used_count": experts.chosen,
        "expert_feed_forward_length": experts.width,
    }


def with_experts(table: GGUFTable, architecture: str, name: str = "mlp.experts", **changes: Any) -> GGUFTable:
    """The table of a relative that has experts, which each layer holds under `name`."""
    tensors = {
        "blk.N.ffn_gate_inp": f"layers.N.{name}.router",
        "blk.N.ffn_gate_exps": f"layers.N.{name}.gate_proj",
        "blk.N.ffn_up_exps": f"layers.N.{name}.up_proj",
        "blk.N.ffn_gate_up_exps": f"layers.N.{name}.gate_up_proj",
        "blk.N.ffn_down_exps": f"layers.N.{name}.down_proj",
    }
    changes.setdefault("convert", stacked_experts)
    return table.extended(architecture, tensors=tensors, rules=[Rule(_read_experts, _write_experts)], **changes)


def has_experts(own: Settings) -> bool:
    """The `claims` of a family with experts that shares its architecture with a dense one."""
    return bool(own.get("expert_count"))


def has_token(token: str) -> Callable[[Settings], bool]:
    """An `is_multimodal` that goes by a token for images."""
    return lambda metadata: token in metadata.listed("tokenizer.ggml.tokens", str)
