"""A Hugging Face folder as the GGUF that llama.cpp expects of its architecture, through the gguf package."""

import json
import re

import gguf
import ml_dtypes  # noqa: F401 (teaches NumPy bfloat16)
import numpy as np
import transformers
from safetensors.numpy import load_file

ARCHITECTURES = {"mistral": "llama", "gemma3_text": "gemma3", "gemma4_text": "gemma4", "qwen3_5_text": "qwen35"}
ARCHITECTURES |= {"ministral": "llama", "ministral3": "mistral3", "gemma4_unified_text": "gemma4"}
ARCHITECTURES |= {"mixtral": "llama", "qwen3_moe": "qwen3moe", "qwen3_5_moe_text": "qwen35moe", "gpt_oss": "gpt-oss"}


def _vocabulary(writer, folder, config, pre):
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    added = {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    ids = tokenizer["model"]["vocab"] | added
    tokens = sorted(ids, key=ids.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if token in added else gguf.TokenType.NORMAL for token in tokens])
    writer.add_token_merges(
        [pair if isinstance(pair, str) else " ".join(pair) for pair in tokenizer["model"]["merges"]]
    )
    writer.add_bos_token_id(config.bos_token_id)
    writer.add_eos_token_id(config.eos_token_id)
    writer.add_add_bos_token(False)
    writer.add_chat_template(json.loads((folder / "tokenizer_config.json").read_bytes())["chat_template"])


def _rope(writer, config, rope, head_size):
    """Write the settings, and return the tensors that stand for the rest."""
    kind = rope["rope_type"]
    size = head_size if kind == "proportional" else int(head_size * rope.get("partial_rotary_factor", 1))
    writer.add_rope_freq_base(rope["rope_theta"])
    writer.add_rope_dimension_count(size)
    if kind in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(kind))
        writer.add_rope_scaling_factor(rope["factor"])
    if kind in ("yarn", "longrope"):
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    if "llama_4_scaling_beta" in rope:
        writer.add_attn_temperature_scale(rope["llama_4_scaling_beta"])
        writer.add_rope_scaling_yarn_beta_fast(rope["beta_fast"])
        writer.add_rope_scaling_yarn_log_mul(rope["mscale_all_dim"])
    functions = transformers.modeling_rope_utils.ROPE_INIT_FUNCTIONS
    if kind == "longrope":
        writer.add_rope_scaling_attn_factors(functions[kind](config)[1])
        return {f"rope_factors_{length}.weight": np.array(rope[f"{length}_factor"]) for length in ("short", "long")}
    if kind in ("llama3", "proportional"):
        scaled = functions[kind](config, layer_type="full_attention" if kind == "proportional" else None)[0].numpy()
        return {"rope_freqs.weight": rope["rope_theta"] ** (-np.arange(0, size, 2) / size) / np.maximum(scaled, 1e-30)}
    return {}


def _settings(writer, config, architecture):
    layers = [config.per_layer_config[index] for index in range(config.num_hidden_layers)]
    head_size = getattr(layers[-1], "head_dim", None) or config.hidden_size // config.num_attention_heads
    kv_heads = [layer.num_key_value_heads for layer in layers]
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(kv_heads if architecture == "gemma4" else kv_heads[0])
    writer.add_key_length(head_size)
    writer.add_value_length(head_size)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    widths, rope = config.intermediate_size, config.rope_parameters
    if experts := getattr(config, "num_local_experts", None) or getattr(config, "num_experts", None):
        writer.add_expert_count(experts)
        writer.add_expert_used_count(getattr(config, "top_k_experts", None) or config.num_experts_per_tok)
        writer.add_expert_feed_forward_length(getattr(config, "moe_intermediate_size", widths))
    if architecture == "qwen35moe":
        writer.add_expert_shared_feed_forward_length(config.shared_expert_intermediate_size)
    if architecture.startswith("granite"):
        writer.add_attention_scale(config.attention_multiplier)
        writer.add_embedding_scale(config.embedding_multiplier)
        writer.add_residual_scale(config.residual_multiplier)
        writer.add_logit_scale(config.logits_scaling)
    if architecture in ("gemma3", "gemma4", "phi3", "gpt-oss"):
        writer.add_sliding_window(config.sliding_window or 0)
    if architecture.startswith("gemma"):
        writer.add_rope_freq_base_swa(rope["sliding_attention"]["rope_theta"])
        writer.add_final_logit_softcapping(config.final_logit_softcapping or 0.0)
        rope = rope["full_attention"]
    if architecture == "gemma4":
        doubled = [config.use_double_wide_mlp and mode == "reuse" for mode in config.kv_sharing_modes]
        widths = [widths * (1 + double) for double in doubled]
        writer.add_sliding_window_pattern([kind == "sliding_attention" for kind in config.layer_types])
        writer.add_shared_kv_layers(config.num_kv_shared_layers)
        writer.add_embedding_length_per_layer_input(getattr(config, "hidden_size_per_layer_input", 0))
        writer.add_key_length_swa(layers[0].head_dim)
        writer.add_value_length_swa(layers[0].head_dim)
        writer.add_rope_dimension_count_swa(layers[0].head_dim)
    if architecture.startswith("qwen35"):
        writer.add_ssm_conv_kernel(config.linear_conv_kernel_dim)
        writer.add_ssm_state_size(config.linear_key_head_dim)
        writer.add_ssm_group_count(config.linear_num_key_heads)
        writer.add_ssm_time_step_rank(config.linear_num_value_heads)
        writer.add_ssm_inner_size(config.linear_num_value_heads * config.linear_value_head_dim)
        writer.add_full_attention_interval(config.layer_types.index("full_attention") + 1)
        writer.add_rope_dimension_sections([*rope["mrope_section"], 0])
    writer.add_feed_forward_length(widths)
    return _rope(writer, config, rope, head_size)


def _delta_net(config, name, values):
    """llama.cpp wants value heads in the order in which tiling the key heads meets them."""
    heads, key_heads = config.linear_num_value_heads, config.linear_num_key_heads
    order = np.arange(heads).reshape(key_heads, -1).T.ravel()

    def reordered(rows):
        return rows.reshape(heads, -1)[order].reshape(rows.shape)

    if name.endswith(("in_proj_qkv.weight", "conv1d.weight")):
        keys, rest = np.split(values.reshape(len(values), -1), [2 * key_heads * config.linear_key_head_dim])
        return np.concatenate([keys, reordered(rest)])
    if name.endswith("out_proj.weight"):
        return reordered(np.ascontiguousarray(values.T)).T
    if name.endswith("A_log"):
        return -np.exp(reordered(values))
    return values if name.endswith("norm.weight") else reordered(values)


def _converted(config, architecture, name, values):
    if architecture in ("llama", "mistral3", "granite", "granitemoe", "smollm3") and (kind := name.split(".")[-2]) in (
        "q_proj",
        "k_proj",
    ):
        heads = config.num_attention_heads if kind == "q_proj" else config.num_key_value_heads
        halves = np.arange(len(values)).reshape(heads, 2, -1)
        return values[halves.transpose(0, 2, 1).ravel()]
    if ".linear_attn." in name:
        return _delta_net(config, name, values)
    return values + 1 if architecture in ("gemma3", "qwen35", "qwen35moe") and name.endswith("norm.weight") else values


def _expert_tensors(architecture, stored):
    """Takes them out of `stored`, and gives them under llama.cpp's names."""
    tensors, single = {}, {}
    for name in [name for name in stored if re.search(r"experts\.|_moe\.|router|mlp\.gate\.|expert_gate|sinks", name)]:
        values, block = stored.pop(name).astype(np.float32), f"blk.{name.split('.')[2]}"
        kind = "bias" if name.endswith("bias") else "weight"
        if match := re.search(r"experts\.(\d+)\.([a-z]+\d?)", name):
            projection = {"w1": "gate", "w2": "down", "w3": "up"}.get(match[2], match[2])
            single.setdefault(f"{block}.ffn_{projection}_exps.weight", {})[int(match[1])] = values
        elif "gate_up_proj" in name and architecture == "gpt-oss":
            values = values.swapaxes(1, 2) if kind == "weight" else values
            tensors |= {f"{block}.ffn_gate_exps.{kind}": values[:, ::2], f"{block}.ffn_up_exps.{kind}": values[:, 1::2]}
        elif "gate_up_proj" in name and architecture == "gemma4":
            tensors[f"{block}.ffn_gate_up_exps.weight"] = values
        elif "gate_up_proj" in name or "input_linear" in name:
            tensors[f"{block}.ffn_gate_exps.weight"], tensors[f"{block}.ffn_up_exps.weight"] = np.split(values, 2, 1)
        elif "down_proj" in name or "output_linear" in name:
            is_transposed = architecture == "gpt-oss" and kind == "weight"
            tensors[f"{block}.ffn_down_exps.{kind}"] = values.swapaxes(1, 2) if is_transposed else values
        else:
            own = {
                "sinks": "attn_sinks.weight",
                "scale": "ffn_gate_inp.scale",
                "per_expert_scale": "ffn_down_exps.scale",
            }
            router = "ffn_gate_inp_shexp.weight" if "shared" in name else f"ffn_gate_inp.{kind}"
            tensors[f"{block}.{own.get(name.split('.')[-1], router)}"] = values.squeeze()
    return tensors | {name: np.stack([each[index] for index in range(len(each))]) for name, each in single.items()}


def write_gguf(folder, path, pre="gpt-2", matrices=np.float32, edit=None, **writer_options):
    """`edit(writer, tensors)` may change the settings and the tensors before they are written."""
    config = transformers.AutoConfig.from_pretrained(folder)
    architecture = ARCHITECTURES.get(config.model_type, config.model_type)
    writer = gguf.GGUFWriter(path, architecture, **writer_options)
    tensors = _settings(writer, config, architecture)
    _vocabulary(writer, folder, config, pre)
    member = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(member, config.num_hidden_layers)
    tensors |= _expert_tensors(architecture, weights := load_file(folder / "model.safetensors"))
    for name, stored in sorted(weights.items(), key=lambda item: "lm_head" in item[0]):
        spelled = name.replace("dt_bias", "dt_proj.bias").replace("layer_scalar", "layer_scalar.weight")
        new_name = names.get_name(spelled, try_suffixes=(".weight", ".bias"))
        if architecture == "gpt-oss":
            new_name = new_name.replace("ffn_norm", "post_attention_norm")
        tensors[new_name] = _converted(config, architecture, name, stored.astype(np.float32))
    if edit:
        edit(writer, tensors)
    for name, values in tensors.items():
        writer.add_tensor(name, np.ascontiguousarray(values, matrices if values.ndim == 2 else np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
