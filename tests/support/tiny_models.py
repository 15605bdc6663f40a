"""Tiny random models from transformers: random norms and biases too, unequal head counts, and short windows."""

import json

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
        if values.ndim == 2:
            values.copy_(noise * values.shape[1] ** -0.5)
        elif values.is_floating_point():
            values.copy_(noise * 0.3 + (values if "norm" in name or "scalar" in name else 0))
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
