import numpy as np
import pytest
import torch
import transformers

import gpuffn as gf
from tests.support import assert_close, llama_cpp, relative_error, set_family
from tests.support.gguf_writer import write_gguf
from tests.support.tiny_models import MODELS, edit_json, oracle_logits, randomized, tiny_config, tiny_model

PROMPT = "The quick brown fox jumps over the lazy dog, twice."
IDS = np.random.default_rng(0).integers(0, 256, 45).tolist()


def decoded_logits(model, ids, start=1):
    """The logits from position `start` − 1 on, a token at a time: a hook sees them and forces the next token."""
    seen = []

    def force(history, logits):
        seen.append(logits.copy())
        return np.where(np.arange(len(logits)) == [*ids, 0][len(history)], 0, -np.inf)

    assert model.generate(ids[:start], max_tokens=len(ids) - start + 1, logits_hook=force).tokens[:-1] == ids[start:]
    return np.array(seen)


@pytest.mark.parametrize("name", MODELS)
def test_prefill_and_decode_are_transformers(name, tiny):
    folder, oracle = tiny(name)
    model, expected = gf.load(folder), oracle_logits(oracle, IDS)
    assert_close(model.logits(IDS), expected, 3e-3)
    if name == "phi3 long":  # up to its original length, the short factors
        assert_close(model.logits(IDS[:32]), short := oracle_logits(oracle, IDS[:32]), 3e-3)
        expected[:32] = short
    assert_close(decoded_logits(model, IDS), expected, 3e-3)


@pytest.mark.parametrize("name", ["llama3", "gemma4 edge", "qwen3.5", "gpt-oss"])
def test_hardware_schedules(name, tiny, device, monkeypatch):
    set_family(monkeypatch, device, "hardware")
    assert_close(decoded_logits(gf.load(tiny(name)[0]), IDS, 30), oracle_logits(tiny(name)[1], IDS)[29:], 3e-3)


# test_quantize.py has llama.cpp run our own file of GPT-2.
@pytest.mark.parametrize("name", [name for name in MODELS if name not in ("qwen2 sliding", "ministral", "gpt2")])
def test_a_gguf_agrees_with_llama_cpp(name, tmp_path):
    # llama.cpp applies no window to these two.
    changes = {"sliding_window": None} if name in ("mistral", "phi3") else {}
    oracle = tiny_model(name, tmp_path, **changes)
    model = gf.load(path := write_gguf(tmp_path, tmp_path / "tiny.gguf"))
    logits = model.logits(ids := model.tokenizer.encode(PROMPT))
    assert_close(logits, oracle_logits(oracle, ids), 3e-3)
    their_ids, theirs = llama_cpp.last_logits(path, PROMPT)
    assert ids == their_ids
    assert_close(logits[-1], theirs, 3e-3)


@pytest.mark.large
def test_a_quantized_file_past_position_512(schedules, tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "max_position_embeddings": 1024}
    tiny_model("llama", tmp_path, **sizes)
    llama_cpp.run("llama-quantize", write_gguf(tmp_path, tmp_path / "f32.gguf"), tmp_path / "packed.gguf", "Q4_K_M")
    oracle = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file="packed.gguf", dtype=torch.float32)
    model, ids = gf.load(tmp_path / "packed.gguf"), np.random.default_rng(1).integers(0, 256, 645).tolist()
    expected = oracle_logits(oracle, ids)
    assert_close(model.logits(ids), expected, 3e-3)
    assert_close(decoded_logits(model, ids, 637), expected[636:], 3e-3)


def test_a_phi3_gguf_keeps_its_window(tiny, tmp_path):
    folder, oracle = tiny("phi3")
    assert_close(gf.load(write_gguf(folder, tmp_path / "tiny.gguf")).logits(IDS), oracle_logits(oracle, IDS), 3e-3)


def test_gemma3s_own_attention_scale(tmp_path):
    oracle = tiny_model("gemma3", tmp_path, query_pre_attn_scalar=70, final_logit_softcapping=2.0)
    assert_close(gf.load(tmp_path).logits(IDS), oracle_logits(oracle, IDS), 3e-3)


@pytest.mark.parametrize(
    ("name", "removed", "old"),
    [
        (
            "llama3",
            [],
            {
                "rope_theta": 500,
                "rope_scaling": {
                    "type": "llama3",
                    "factor": 8,
                    "low_freq_factor": 1,
                    "high_freq_factor": 4,
                    "original_max_position_embeddings": 32,
                },
            },
        ),
        (
            "gemma3",
            ["layer_types", "tie_word_embeddings"],
            {"rope_theta": 2000, "rope_local_base_freq": 100, "rope_scaling": {"rope_type": "linear", "factor": 8}},
        ),
        ("gemma4", ["per_layer_config"], {"global_head_dim": 24, "num_global_key_value_heads": 1}),
        ("qwen2 sliding", ["layer_types"], {"rope_theta": 1e4, "rope_scaling": None}),
        ("qwen3.5", ["layer_types"], {"rope_theta": 500, "full_attention_interval": 4}),
        (
            "phi3 long",
            [],
            {
                "partial_rotary_factor": 0.5,
                "rope_scaling": {"type": "su", "short_factor": [1, 1.1, 1.2, 1.3], "long_factor": [1.5, 3, 5, 8]},
            },
        ),
    ],
)
def test_old_spellings_of_a_config(name, removed, old, tmp_path):
    oracle = tiny_model(name, tmp_path)
    edit_json(tmp_path / "config.json", "rope_parameters", *removed, **old)
    assert_close(gf.load(tmp_path).logits(IDS), oracle_logits(oracle, IDS), 3e-3)


def test_theta_in_rope_parameters_counts(folder, tiny):
    edit_json(folder / "config.json", rope_parameters={"rope_type": "default", "rope_theta": 1e6})
    logits = gf.load(folder).logits(IDS)
    assert_close(logits, oracle_logits(transformers.AutoModelForCausalLM.from_pretrained(folder), IDS), 3e-3)
    assert relative_error(logits, oracle_logits(tiny("llama")[1], IDS)) > 0.03


@pytest.mark.parametrize(
    ("name", "family", "vision"),
    [
        (
            "gemma3",
            "Gemma3",
            {"intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 32},
        ),
        ("gemma4 edge", "Gemma4", {"intermediate_size": 8, "num_hidden_layers": 1, "position_embedding_size": 4}),
        ("gemma4 unified", "Gemma4Unified", {"mm_embed_dim": 8, "output_proj_dims": 8, "mm_posemb_size": 4}),
        ("ministral3", "Mistral3", {"intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}),
        ("qwen3.5", "Qwen3_5", {"intermediate_size": 8, "depth": 1, "num_heads": 1, "out_hidden_size": 64}),
    ],
)
def test_a_multimodal_checkpoint_loads_its_text_model(name, family, vision, tmp_path):
    config = getattr(transformers, f"{family}Config")(
        text_config=tiny_config(name, pad_token_id=0), vision_config={"hidden_size": 8, **vision}
    )
    oracle = randomized(getattr(transformers, f"{family}ForConditionalGeneration")(config))
    oracle.save_pretrained(tmp_path)
    assert_close(gf.load(tmp_path).logits(IDS), oracle_logits(oracle, IDS), 3e-3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_checkpoints_and_ragged_sizes(dtype, tmp_path):
    oracle = tiny_model("llama3", tmp_path, hidden_size=60, intermediate_size=77, num_attention_heads=6)
    oracle.to(dtype).save_pretrained(tmp_path)
    expected = oracle_logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32), IDS)
    assert_close(gf.load(tmp_path).logits(IDS), expected, 3e-3)


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("llama", {"model_type": "mamba"}, "'mamba' is not supported; these are: llama"),
        ("llama", {"mlp_bias": True}, "mlp_bias"),
        ("llama", {"hidden_act": "relu"}, "hidden_act = 'relu'"),
        ("llama", {"rope_parameters": {"rope_type": "spiral"}}, "RoPE type 'spiral'"),
        ("llama", {"quantization_config": {"quant_method": "gptq"}}, "quantization_config.*gptq"),
        ("llama", {"num_hidden_layers": 1}, "does not implement, such as model.layers.1"),
        ("llama", {"num_hidden_layers": 3}, "lacks the tensor layers.2"),
        ("llama", {"num_key_value_heads": 4}, r"k_proj.weight has shape \(32, 64\)"),
        ("llama", {"num_attention_heads": "many"}, "num_attention_heads must be an integer"),
        ("qwen3", {"layer_types": ["chunked_attention"] * 2}, "chunked_attention"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma4", {"enable_moe_block": True}, "top_k_experts"),
        ("mixtral", {"num_experts_per_tok": 5}, "5 experts cannot be chosen from 4"),
    ],
)
def test_what_is_not_implemented_is_refused_before_any_upload(name, changes, words, tmp_path, device, monkeypatch):
    tiny_model(name, tmp_path)
    edit_json(tmp_path / "config.json", **changes)
    with monkeypatch.context() as patch, pytest.raises(gf.Error, match=words):
        patch.setattr(device, "allocate", None)
        gf.load(tmp_path)
    assert gf.run_linear([2.0], [[3.0]]).numpy() == 6
