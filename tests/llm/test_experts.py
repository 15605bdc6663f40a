"""The ways in which experts are stored. test_architectures.py compares each family with its oracles."""

import json

import gguf
import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file

import gpuffn as gf
from tests.support import assert_close, decode_labels, forcing
from tests.support.gguf_writer import write_gguf
from tests.support.tiny_models import edit_json, oracle_logits, tiny_model

IDS = np.random.default_rng(0).integers(0, 256, 45).tolist()


def test_dense_layers_among_the_experts_and_weights_that_are_not_renormalized(tmp_path):
    oracle = tiny_model("qwen3 moe", tmp_path, mlp_only_layers=[0], norm_topk_prob=False)
    assert_close(gf.load(tmp_path).logits(IDS), oracle_logits(oracle, IDS), 3e-3)


@pytest.mark.parametrize("name", ["mixtral", "granite moe", "qwen3.5 moe"])
def test_experts_as_transformers_holds_them_in_memory(name, tiny, tmp_path):
    tiny(name)[1].save_pretrained(tmp_path, save_original_format=False)
    assert any(key.endswith("experts.gate_up_proj") for key in load_file(tmp_path / "model.safetensors"))
    assert_close(gf.load(tmp_path).logits(IDS), oracle_logits(tiny(name)[1], IDS), 3e-3)


def test_the_first_ggufs_of_mixtral_have_a_tensor_for_each_expert(tiny, tmp_path):
    def unstack(writer, tensors):
        for name in [name for name in tensors if "_exps" in name]:
            tensors.update({name.replace("_exps", f".{index}"): each for index, each in enumerate(tensors.pop(name))})

    path = write_gguf(tiny("mixtral")[0], tmp_path / "old.gguf", edit=unstack)
    assert_close(gf.load(path).logits(IDS), oracle_logits(tiny("mixtral")[1], IDS), 3e-3)


def test_a_missing_expert_is_named(tmp_path):
    tiny_model("mixtral", tmp_path)
    weights = load_file(path := tmp_path / "model.safetensors")
    save_file(
        {name: each for name, each in weights.items() if "layers.1.block_sparse_moe.experts.2.w3" not in name}, path
    )
    with pytest.raises(gf.FileError, match=r"experts beside model.layers.1.*w3.weight are not all there"):
        gf.load(tmp_path)


def test_gpt_oss_in_mxfp4(tmp_path, rng):
    oracle = tiny_model("gpt-oss", tmp_path)
    weights = load_file(path := tmp_path / "model.safetensors")
    for name in [name for name in weights if name.endswith(("gate_up_proj", "down_proj"))]:
        count, columns, rows = weights.pop(name).shape
        blocks = weights[f"{name}_blocks"] = rng.integers(0, 256, (count, rows, columns // 32, 16), np.uint8)
        scales = weights[f"{name}_scales"] = rng.integers(120, 124, blocks.shape[:3], np.uint8)
        values = transformers.integrations.mxfp4.convert_moe_packed_tensors(
            torch.tensor(blocks), torch.tensor(scales), dtype=torch.float32
        )
        oracle.state_dict()[name].copy_(values)
    save_file(weights, path)
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "mxfp4"})
    model = gf.load(tmp_path)
    assert {
        dtype.name for name, dtype in model.plan.targets.items() if "_proj.weight" in name and "expert" in name
    } == {"mxfp4"}
    assert_close(model.logits(IDS), oracle_logits(oracle, IDS), 3e-3)


def test_the_end_of_a_message_does_not_end_a_turn_of_gpt_oss(tmp_path):
    tiny_model("gpt-oss", tmp_path)
    text = (tmp_path / "tokenizer.json").read_text()
    for old, new in {"<|begin|>": "<|end|>", "<|im_start|>": "<|call|>", "<|im_end|>": "<|return|>"}.items():
        text = text.replace(old, new)
    (tmp_path / "tokenizer.json").write_text(text)
    ids = {token["content"]: token["id"] for token in json.loads(text)["added_tokens"]}
    path = write_gguf(tmp_path, tmp_path / "a.gguf", edit=lambda writer, _: writer.add_eot_token_id(ids["<|end|>"]))
    assert gguf.GGUFReader(path).get_field("tokenizer.ggml.eot_token_id")
    for end in ("<|call|>", "<|return|>"):
        said = [40, ids["<|end|>"], 41]
        assert gf.load(path).generate([1], logits_hook=forcing([*said, ids[end]]), max_tokens=9).tokens == said


@pytest.mark.large
def test_stacks_over_the_binding_limit(tiny, small_device):
    folder, oracle = tiny("gpt-oss")
    model = gf.load(folder, device=small_device)
    assert len(model.plan.decoder.layers[0].mlp.experts.gate_proj.buffers) > 1
    assert_close(model.logits(IDS), oracle_logits(oracle, IDS), 3e-3)


def test_a_decode_step_sorts_nothing_and_is_one_graph(tiny):
    model = gf.load(tiny("qwen3 moe")[0])
    model.generate([1], max_tokens=14, ignore_eos=True)
    assert len(model.engine.runner.graphs._kept) == 1
    labels = decode_labels(model)
    assert {label: count for label, count in labels.items() if "expert" in label} == dict.fromkeys(
        ["experts_route", "experts_ffn", "experts_down", "experts_mix"], 2
    )
