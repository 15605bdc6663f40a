"""Tiny random models from transformers: random norms and biases too, unequal head counts, and short windows."""

import json
import math

import tokenizers
import torch
import transformers

SPECIALS = ["<|begin|>", "<|im_start|>", "<|im_end|>"]
VOCABULARY = 256 + 1 + len(SPECIALS)
BOS, START, END = range(257, VOCABULARY)
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% if enable_thinking %}<think>{% endif %}{% endif %}"
)
_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "bos_token_id": BOS,
    "eos_token_id": END,
    "pad_token_id": None,
    "rms_norm_eps": 1e-5,
}
_SCALED = {"rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 32}
_GEMMA4 = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "head_dim": 16,
    "global_head_dim": 24,
    "sliding_window": 7,
    "vocab_size_per_layer_input": VOCABULARY,
    "final_logit_softcapping": 3.0,
}
_QWEN35 = {
    "num_hidden_layers": 4,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "rope_parameters": {"rope_theta": 500.0, "partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1]},
}
_GRANITE = {"embedding_multiplier": 5.0, "residual_multiplier": 0.4, "logits_scaling": 3.0, "attention_multiplier": 0.1}
_EXPERTS = {"num_experts": 6, "moe_intermediate_size": 32}
MODELS = {
    "llama": ("LlamaConfig", {}),
    "llama3": (
        "LlamaConfig",
        {
            "attention_bias": True,
            "tie_word_embeddings": True,
            "rope_parameters": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **_SCALED},
        },
    ),
    "mistral": ("MistralConfig", {"sliding_window": 7, "head_dim": 24}),
    "ministral": (
        "MinistralConfig",
        {"sliding_window": 7, "head_dim": 24, "layer_types": ["full_attention", "sliding_attention"]},
    ),
    "ministral3": (
        "Ministral3Config",
        {
            "head_dim": 24,
            "rope_parameters": {
                "rope_type": "yarn",
                **_SCALED,
                "beta_fast": 4.0,
                "mscale": 1.0,
                "mscale_all_dim": 0.7,
                "llama_4_scaling_beta": 0.3,
            },
        },
    ),
    "qwen2": ("Qwen2Config", {"rope_parameters": {"rope_type": "yarn", **_SCALED}}),
    "qwen2 sliding": ("Qwen2Config", {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1}),
    "qwen3": ("Qwen3Config", {"head_dim": 24}),
    "phi3": ("Phi3Config", {"sliding_window": 7}),
    "phi3 long": (
        "Phi3Config",
        {
            "original_max_position_embeddings": 32,
            "rope_parameters": {
                "rope_type": "longrope",
                "partial_rotary_factor": 0.5,
                "short_factor": [1.0, 1.1, 1.2, 1.3],
                "long_factor": [1.5, 3.0, 5.0, 8.0],
            },
        },
    ),
    "gemma3": (
        "Gemma3TextConfig",
        {
            "num_hidden_layers": 6,
            "head_dim": 24,
            "query_pre_attn_scalar": 24,
            "sliding_window": 7,
            "rope_parameters": {
                "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 2000.0},
                "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
            },
        },
    ),
    "gemma4": (
        "Gemma4TextConfig",
        _GEMMA4 | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1},
    ),
    "gemma4 edge": (
        "Gemma4TextConfig",
        _GEMMA4 | {"hidden_size_per_layer_input": 32, "num_kv_shared_layers": 2, "use_double_wide_mlp": True},
    ),
    "gemma4 unified": (
        "Gemma4UnifiedTextConfig",
        {key: value for key, value in _GEMMA4.items() if "per_layer" not in key}
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    ),
    "qwen3.5": ("Qwen3_5TextConfig", _QWEN35),
    "granite": ("GraniteConfig", _GRANITE),
    "gpt2": ("GPT2Config", {"n_inner": 96}),
    "smollm3": ("SmolLM3Config", {"num_hidden_layers": 4}),
    "granite moe": ("GraniteMoeConfig", _GRANITE | {"num_local_experts": 5, "num_experts_per_tok": 3}),
    "mixtral": ("MixtralConfig", {"num_local_experts": 4}),
    "qwen3 moe": ("Qwen3MoeConfig", _EXPERTS | {"head_dim": 24, "num_experts_per_tok": 2, "norm_topk_prob": True}),
    "qwen3.5 moe": (
        "Qwen3_5MoeTextConfig",
        _QWEN35 | _EXPERTS | {"num_experts_per_tok": 2, "shared_expert_intermediate_size": 64},
    ),
    "gemma4 moe": (
        "Gemma4TextConfig",
        _GEMMA4 | _EXPERTS | {"hidden_size_per_layer_input": 0, "enable_moe_block": True, "top_k_experts": 2},
    ),
    "gpt-oss": (
        "GptOssConfig",
        {
            "head_dim": 16,
            "sliding_window": 7,
            "num_local_experts": 6,
            "num_experts_per_tok": 2,
            # llama.cpp rounds the ends of YaRN's ramp, which the model does not. With this theta they are whole.
            "rope_parameters": {"rope_type": "yarn", **_SCALED, "rope_theta": (16 / math.pi) ** 4, "truncate": False},
        },
    ),
}


def write_tokenizer(folder):
    """Bytes, one merge and three special tokens."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate([*alphabet, "zq"])}, [("z", "q")]))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(SPECIALS)
    core.save(str(folder / "tokenizer.json"))
    config = {"bos_token": SPECIALS[0], "eos_token": SPECIALS[2], "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def randomized(model):
    generator = torch.Generator().manual_seed(0)
    for name, values in model.state_dict().items():
        noise = torch.randn(values.shape, generator=generator)
        if values.ndim == 2 and "bias" not in name:
            values.copy_(noise * values.shape[1] ** -0.5)
        elif values.ndim == 3 and "experts" in name:  # gpt-oss's are large enough to reach its limit of 7
            is_clamped = model.config.model_type == "gpt_oss" and "gate_up" in name
            values.copy_(noise * (0.5 if is_clamped else 0.01 if model.config.model_type == "gpt_oss" else 0.125))
        elif values.is_floating_point():
            values.copy_(noise * 0.3 + (values if "norm" in name or "scal" in name else 0))
        # Gemma 4 has no 1/√size on its scores and leaves that to this weight. At a weight of 1, attention is so sharp
        # that the f16 cache alone moves the logits by 2e-3 to 5e-3.
        if "k_norm" in name and model.config.model_type.startswith("gemma4"):
            values *= len(values) ** -0.5
    return model.eval()


def tiny_config(name, **changes):
    kind, options = MODELS[name]
    return getattr(transformers, kind)(**json.loads(json.dumps(_COMMON | options | changes)))


def tiny_model(name, folder, **changes):
    """Save it in `folder`, and return it as the oracle."""
    model = randomized(
        transformers.AutoModelForCausalLM.from_config(tiny_config(name, **changes), attn_implementation="eager")
    )
    model.save_pretrained(folder)
    write_tokenizer(folder)
    return model


def oracle_logits(model, ids):
    with torch.no_grad():
        return model(torch.tensor([list(ids)]), use_cache=False).logits[0].numpy()


def edit_json(path, *removed, **changes):
    values = json.loads(path.read_bytes()) if path.exists() else {}
    path.write_text(json.dumps({key: value for key, value in values.items() if key not in removed} | changes))
