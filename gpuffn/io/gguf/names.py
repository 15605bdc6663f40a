"""llama.cpp's names for settings and tensors, in transformers' terms."""

import math
import re
from collections.abc import Collection
from typing import Any

from gpuffn.errors import UnsupportedError
from gpuffn.settings import Settings

MAX_LAYERS = 1024

_MODEL_TYPES = {
    "gemma3": "gemma3_text",
    "gemma-embedding": "gemma3_text",
    "gemma4": "gemma4_text",
    "gpt-oss": "gpt_oss",
    "mistral3": "ministral3",
    "qwen3moe": "qwen3_moe",
    "qwen35": "qwen3_5_text",
    "qwen35moe": "qwen3_5_moe_text",
}
_WITH_EXPERTS = {"llama": "mixtral", "granite": "granitemoe"}
PERMUTED = ("llama", "mistral3", "granite", "granitemoe", "smollm3")
"""The converter reorders the rows of their Q and K, so that RoPE turns neighbouring dimensions."""
GRANITE_SETTINGS = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
_SETTINGS = {
    "attention.layer_norm_epsilon": "layer_norm_eps",
    "expert_used_count": "num_experts_per_tok",
    "embedding_length": "hidden_size",
    "context_length": "max_position_embeddings",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "final_logit_softcapping": "final_logit_softcapping",
    "full_attention_interval": "full_attention_interval",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}
_ROPE = {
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
_OTHER_ROPE = {
    *("rope.scaling.type", "rope.scaling.yarn_attn_factor", "rope.freq_base_swa", "rope.dimension_count_swa"),
    *("rope.scaling.finetuned", "rope.dimension_sections", "rope.mrope_section", "rope.mrope_interleaved"),
}
# Settings that change the maths, with the only values that are implemented.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "expert_gating_func": (0, 1),
    "expert_weights_scale": (0, 1),
    "expert_group_count": (0, 1),
    "attention.max_alibi_bias": (0,),
    "attention.clamp_kqv": (0,),
    "attention.scale": (),
    "attn_logit_softcapping": (0,),
    "logit_scale": (0, 1),
    "embedding_scale": (0, 1),
    "residual_scale": (0, 1),
    "rope.scaling.alpha": (0,),
    "rope.scaling.yarn_ext_factor": (1, -1),
    "ssm.v_head_reordered": (True,),
}
_TENSORS = {
    "token_embd": "embed_tokens",
    "output_norm": "norm",
    "output": "lm_head",
    "per_layer_token_embd": "embed_tokens_per_layer",
    "per_layer_model_proj": "per_layer_model_projection",
    "per_layer_proj_norm": "per_layer_projection_norm",
    "dense_2": "dense.0",
    "dense_3": "dense.1",
}
_BERT_TENSORS = {
    "token_embd": "embeddings.word_embeddings",
    "position_embd": "embeddings.position_embeddings",
    "token_types": "embeddings.token_type_embeddings",
    "token_embd_norm": "embeddings.LayerNorm",
    "cls.output.weight": "dense.1.weight",
    "cls.output.bias": "dense.1.bias",
    "cls": "dense.0",
}
_BERT_LAYER_TENSORS = {
    "attn_q": "attention.self.query",
    "attn_k": "attention.self.key",
    "attn_v": "attention.self.value",
    "attn_output": "attention.output.dense",
    "attn_output_norm": "attention.output.LayerNorm",
    "ffn_up": "intermediate.dense",
    "ffn_down": "output.dense",
    "layer_output_norm": "output.LayerNorm",
}
_LAYER_TENSORS = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_qkv": "self_attn.qkv_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "mlp.experts.router",
    "ffn_gate_exps": "mlp.experts.gate_proj",
    "ffn_up_exps": "mlp.experts.up_proj",
    "ffn_gate_up_exps": "mlp.experts.gate_up_proj",
    "ffn_down_exps": "mlp.experts.down_proj",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "ffn_gate_shexp": "mlp.shared_expert.gate_proj",
    "ffn_up_shexp": "mlp.shared_expert.up_proj",
    "ffn_down_shexp": "mlp.shared_expert.down_proj",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "attn_sinks.weight": "self_attn.sinks",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "layer_output_scale.weight": "layer_scalar",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_dt": "linear_attn.dt_bias",
    "ssm_a": "linear_attn.A_log",  # see gguf_tensors.py
}
_OWN_LAYER_TENSORS = {
    **{name: {"ffn_norm": "pre_feedforward_layernorm"} for name in ("gemma3", "gemma-embedding", "gemma4")},
    **{name: {"attn_qkv": "linear_attn.in_proj_qkv"} for name in ("qwen35", "qwen35moe")},
    "phi3": {"ffn_up": "mlp.gate_up_proj"},
}


def _tables(architecture: str) -> tuple[dict[str, str], str, dict[str, str]]:
    """The names outside the layers, what the layers are called, and the names within one."""
    if architecture == "bert":
        return _BERT_TENSORS, "encoder.layer", _BERT_LAYER_TENSORS
    return _TENSORS, "layers", _LAYER_TENSORS | _OWN_LAYER_TENSORS.get(architecture, {})


def tensor_name(architecture: str, name: str, layers: int) -> str | None:
    """None for a tensor of a multi-token-prediction layer, which plain decoding does not use."""
    prefix, (table, layer, layer_table) = "", _tables(architecture)
    if match := re.fullmatch(r"blk\.([0-9]{1,4})\.(.+)", name):
        if int(match[1]) >= layers and architecture.startswith("qwen35"):
            return None
        prefix, name, table = f"{layer}.{match[1]}.", match[2], layer_table
    stem, dot, suffix = name.partition(".")
    return prefix + table.get(name, table.get(stem, stem) + dot + suffix)


def gguf_name(architecture: str, name: str) -> str:
    """The reverse of `tensor_name`."""
    prefix, (table, layer, layer_table) = "", _tables(architecture)
    if match := re.fullmatch(rf"{layer}\.([0-9]+)\.(.+)", name):
        prefix, name, table = f"blk.{match[1]}.", match[2], layer_table
    # Of two names for one tensor, the first is the usual one, but these architectures take the second for that norm.
    reverse = {ours: theirs for theirs, ours in reversed(table.items())}
    if architecture in ("gpt-oss", "qwen35", "qwen35moe"):
        reverse["post_attention_layernorm"] = "post_attention_norm"
    stem, dot, suffix = name.rpartition(".")
    return prefix + reverse.get(name, reverse.get(stem, stem) + dot + suffix)


def _renamed(own: Settings, table: dict[str, str]) -> dict[str, Any]:
    return {new: own.values[old] for old, new in table.items() if old in own.values}


def _yarn_multiplier(own: Settings) -> float:
    """The converter writes two settings under this key: transformers' whole magnitude, and vLLM's multiplier of it."""
    value = own.real(key := "rope.scaling.yarn_attn_factor", 1.0)
    if value <= 1:  # no magnitude is less
        return value
    if not math.isclose(value, 1 + 0.1 * math.log(own.real("rope.scaling.factor")), rel_tol=1e-3):
        raise UnsupportedError(f"{own.origin}: {key} = {value:g} may be RoPE's magnitude or a multiplier of it")
    return 1.0


def _rope(own: Settings, tensors: Collection[str]) -> dict[str, Any]:
    own.require_known({*_ROPE, *_OTHER_ROPE, *_NEUTRAL, *(key for key in own.values if not key.startswith("rope."))})
    rope = {"mscale": 1.0} | _renamed(own, _ROPE)
    kind = own.get("rope.scaling.type", "linear")
    if "rope_factors_long.weight" in tensors:
        kind, rope["attention_factor"] = "longrope", 1.0  # the file's attn_factor is all of it
    elif kind == "none" or (kind == "linear" and not rope.get("factor")):
        kind = "default"
    elif kind == "yarn":
        rope["attn_factor"] = own.real("rope.scaling.attn_factor", 1.0) * _yarn_multiplier(own)
    return rope | {"rope_type": kind}


def _gemma(own: Settings, values: dict[str, Any], tensors: Collection[str], generation: int) -> dict[str, Any]:
    layers = values["num_hidden_layers"]
    local = {"rope_theta": own.real("rope.freq_base_swa", 1e4), "rotary_size": own.get("rope.dimension_count_swa")}
    gemma: dict[str, Any] = {
        "rope_parameters": {"full_attention": values["rope_parameters"], "sliding_attention": local}
    }
    if isinstance(own.get("attention.sliding_window_pattern"), list):
        pattern = own.items("attention.sliding_window_pattern", int, layers)
    else:
        period = own.integer("attention.sliding_window_pattern", 6)
        pattern = [values["sliding_window"] and (index + 1) % period for index in range(layers)]
    gemma["layer_types"] = ["sliding_attention" if sliding else "full_attention" for sliding in pattern]
    head_size = own.integer("attention.key_length", 256)
    if generation == 3:
        # The file does not hold this. Only the 27B model, the one with 62 layers, differs from its head size.
        per_head = own.integer("embedding_length") // own.integer("attention.head_count")
        return gemma | {"query_pre_attn_scalar": per_head if layers == 62 else head_size}
    kv_heads = own.get("attention.head_count_kv")
    kv_heads = own.items("attention.head_count_kv", int, layers) if isinstance(kv_heads, list) else [kv_heads] * layers
    sizes = [own.integer("attention.key_length_swa") if sliding else head_size for sliding in pattern]
    own_cache = layers - own.integer("attention.shared_kv_layers", 0, 0)
    return gemma | {
        "per_layer_config": {str(i): {"head_dim": sizes[i], "num_key_value_heads": kv_heads[i]} for i in range(layers)},
        "attention_k_eq_v": any(f"blk.{i}.attn_v.weight" not in tensors for i in range(own_cache)),
        "hidden_size_per_layer_input": own.get("embedding_length_per_layer_input", 0),
        "enable_moe_block": bool(own.get("expert_count")),
        "top_k_experts": own.get("expert_used_count"),
    }


def model_type(metadata: Settings) -> str:
    architecture = metadata.text("general.architecture")
    if metadata.get(f"{architecture}.expert_count") and architecture in _WITH_EXPERTS:
        return _WITH_EXPERTS[architecture]
    return _MODEL_TYPES.get(architecture, architecture)


def translate_settings(metadata: Settings, tensors: Collection[str]) -> Settings:
    architecture = metadata.text("general.architecture")
    prefix = f"{architecture}."
    own = Settings(
        metadata.origin, {k.removeprefix(prefix): v for k, v in metadata.values.items() if k.startswith(prefix)}
    )
    is_granite = architecture.startswith("granite")
    for key, neutral in _NEUTRAL.items():
        if not (is_granite and key in GRANITE_SETTINGS):
            own.require(key, *neutral)
    own.require("attention.causal", architecture not in ("bert", "gemma-embedding"))
    per_head = own.integer("embedding_length") // own.integer("attention.head_count")
    own.require("attention.value_length", own.get("attention.key_length", per_head))
    values: dict[str, Any] = _renamed(own, _SETTINGS) | {
        "num_hidden_layers": own.integer("block_count", None, 1, MAX_LAYERS)
        - own.integer("nextn_predict_layers", 0, 0),
        "sliding_window": own.integer("attention.sliding_window", 0, 0) or None,
        "tie_word_embeddings": "output.weight" not in tensors,
        "rope_parameters": _rope(own, tensors),
        "norm_topk_prob": True,
        "rope_interleaved": architecture in PERMUTED,
        "rope_factors_are_tensors": True,
        "norms_include_one": True,
        "linear_tiled_heads": True,
    }
    values.setdefault("head_dim", per_head)
    values.setdefault("num_key_value_heads", values["num_attention_heads"])
    if architecture in ("gemma3", "gemma-embedding", "gemma4"):
        values |= _gemma(own, values, tensors, 4 if architecture == "gemma4" else 3)
        values["use_bidirectional_attention"] = True if architecture == "gemma-embedding" else None
    if is_granite:
        own.require("rope.scaling.finetuned", True)  # false stands for no RoPE at all
        values["attention_multiplier"] = own.integer("attention.key_length", per_head) ** -0.5
        values |= {key: value for key, value in _renamed(own, GRANITE_SETTINGS).items() if value}
    if architecture == "gpt-oss":
        values["rope_parameters"]["truncate"] = False  # the file has no key for it
    if architecture.startswith("qwen35"):
        values["linear_value_head_dim"] = own.integer("ssm.inner_size") // own.integer("ssm.time_step_rank")
    return Settings(metadata.origin, values)
