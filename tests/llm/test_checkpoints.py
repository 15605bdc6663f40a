"""The model that loads is the one that was meant, with all of its settings."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file

import gpuffn as gf
from gpuffn.export.writer import write_gguf as export_gguf
from gpuffn.io.hf import generation_keys
from gpuffn.runtime.weight import WeightBuffer
from tests.support import assert_close
from tests.support.gguf_writer import write_gguf
from tests.support.tiny_models import BOS, END, edit_json, oracle_logits, tiny_model

IDS = list(range(3, 48))


def changed(folder, name="model.safetensors", **factors):
    """Write the folder's weights again, all negated or with some scaled."""
    weights = load_file(folder / "model.safetensors")
    save_file({key: values * factors.get(key, 1 if factors else -1) for key, values in weights.items()}, folder / name)
    return folder / name


def test_a_stored_head_outranks_the_flag(folder):
    edit_json(folder / "config.json", tie_word_embeddings=True)
    expected = oracle_logits(transformers.AutoModelForCausalLM.from_pretrained(folder), IDS)
    assert_close(gf.load(folder).logits(IDS), expected, 3e-3)


def test_an_equal_copy_of_the_embedding_costs_no_memory(folder, model, device, monkeypatch):
    monkeypatch.setattr("gpuffn.io.matching._COMPARED_AT_ONCE", 640)
    edit_json(folder / "config.json", tie_word_embeddings=True)
    weights = load_file(folder / "model.safetensors")
    head = weights["lm_head.weight"] = weights["model.embed_tokens.weight"].copy()
    save_file(weights, folder / "model.safetensors")
    before, tied = device.allocated_bytes, gf.load(folder)
    assert (
        device.allocated_bytes - before
        == gf.estimate_memory(folder).weights
        == model.plan.estimate().weights - head.nbytes
    )
    head[7] *= 2
    save_file(weights, folder / "model.safetensors")
    assert_close(gf.load(folder).logits(IDS)[:, 7], 2 * tied.logits(IDS)[:, 7])
    export_gguf(folder, path := folder.parent / "untied.gguf", "f32")
    assert_close(gf.load(path).logits(IDS)[:, 7], 2 * tied.logits(IDS)[:, 7], 1e-3)


def test_the_file_that_is_named_loads(folder, model, tmp_path):
    named = changed(folder, "finetuned.safetensors", **{"lm_head.weight": 2})
    assert_close(gf.load(named).logits(IDS), 2 * model.logits(IDS))
    edit_json(shutil.copy(folder / "config.json", folder / "other.json"), max_position_embeddings=99)
    assert gf.load(folder / "other.json").context == 99
    edit_json(folder / "config.json", transformers_weights=named.name)
    assert_close(gf.load(folder).logits(IDS), 2 * model.logits(IDS))


def test_a_single_file_comes_before_an_index_unless_that_is_named(folder, tiny, model, tmp_path):
    new = changed(folder, **{"lm_head.weight": 2}).rename(tmp_path / "new")
    tiny("llama")[1].save_pretrained(folder, max_shard_size="100KB")
    new.rename(folder / "model.safetensors")
    assert_close(
        gf.load(folder).logits(IDS), oracle_logits(transformers.AutoModelForCausalLM.from_pretrained(folder), IDS), 3e-3
    )
    for source in (folder / "model.safetensors.index.json", max(folder.glob("model-*"))):
        assert np.array_equal(gf.load(source).logits(IDS), model.logits(IDS))


def test_a_lora_is_not_passed_over(folder, model, tmp_path):
    edit_json(folder / "adapter_config.json", peft_type="LORA")
    save_file({"lora_A.weight": np.ones((2, 64), np.float32)}, folder / "adapter_model.safetensors")
    as_gguf = write_gguf(folder, tmp_path / "lora.gguf", edit=lambda writer, _: writer.add_type("adapter"))
    for source in (folder, folder / "adapter_model.safetensors", as_gguf):
        with pytest.raises(gf.UnsupportedError, match=r"LoRA|adapter"):
            gf.load(source)
    assert np.array_equal(gf.load(folder / "model.safetensors").logits(IDS), model.logits(IDS))


def test_tokens_that_only_the_tokenizers_config_adds(folder):
    added = {"260": {"content": "<|tool|>", "special": True}}
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder=added)
    assert gf.load_tokenizer(folder).encode("<|tool|>") == [260]


@pytest.mark.parametrize("kind", ["model.safetensors", "tiny.gguf"])
@pytest.mark.parametrize("how", ["rename", "copy", "truncate"])
def test_a_file_that_changes_in_mid_load(kind, how, folder, tmp_path, monkeypatch):
    write_gguf(folder, folder / "tiny.gguf")
    other = shutil.copytree(folder, tmp_path / "other")
    changed(other)
    write_gguf(other, other / "tiny.gguf")
    change = {"rename": shutil.move, "copy": shutil.copyfile, "truncate": lambda _, path: path.write_bytes(b"")}[how]
    fill, calls = WeightBuffer.fill, iter(range(99))

    def changing(*arguments):
        if next(calls) == 3:
            change(other / kind, folder / kind)
        return fill(*arguments)

    monkeypatch.setattr(WeightBuffer, "fill", changing)
    with pytest.raises(gf.FileError, match="changed while"):
        gf.load(folder / kind)


@pytest.mark.parametrize("kind", ["", "tiny.gguf"])
def test_a_loaded_model_needs_no_file(kind, folder, model):
    write_gguf(folder, folder / "tiny.gguf")
    loaded, messages = gf.load(folder / kind), [{"role": "user", "content": "Hi"}]
    shutil.rmtree(folder)
    assert loaded.generate_batch([messages] * 2, max_tokens=4) == [model.chat(messages, max_tokens=4)] * 2


def test_yarns_attn_factor_multiplies_its_magnitude(tmp_path):
    yarn = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 500.0, "original_max_position_embeddings": 32}
    expected = oracle_logits(tiny_model("qwen3", tmp_path, rope_parameters=yarn | {"attention_factor": 1.0}), IDS)
    edit_json(tmp_path / "config.json", rope_parameters=yarn | {"attn_factor": 0.87824886})

    def as_gguf(value):
        return write_gguf(
            tmp_path, tmp_path / "tiny.gguf", edit=lambda writer, _: writer.add_rope_scaling_yarn_attn_factor(value)
        )

    for source in (tmp_path, as_gguf(0.87824886)):
        assert_close(gf.load(source).logits(IDS), expected, 3e-3)
    assert_close(gf.load(as_gguf(1.1386294)).logits(IDS), gf.load(as_gguf(1.0)).logits(IDS))  # the usual magnitude
    with pytest.raises(gf.UnsupportedError, match="yarn_attn_factor"):
        gf.load(as_gguf(1.5))


def test_an_unknown_rope_setting_is_refused(folder, tmp_path):
    path = write_gguf(folder, tmp_path / "tiny.gguf", edit=lambda writer, _: writer.add_float32("llama.rope.twist", 2))
    edit_json(folder / "config.json", rope_parameters={"rope_type": "default", "twist": 2})
    for source in (folder, path):
        with pytest.raises(gf.UnsupportedError, match="twist"):
            gf.load(source)


def test_mistral_with_layer_types_is_ministral(tiny, tmp_path):
    edit_json(shutil.copytree(tiny("ministral")[0], tmp_path / "model") / "config.json", model_type="mistral")
    assert_close(gf.load(tmp_path / "model").logits(IDS), oracle_logits(tiny("ministral")[1], IDS), 3e-3)


def test_every_key_of_the_generation_config_has_a_place():
    tables = (
        generation_keys.FOLLOWED,
        generation_keys.HARMLESS,
        generation_keys.REFUSED,
        generation_keys.REFUSED_IN_SAMPLING,
    )
    keys = set(transformers.GenerationConfig().to_dict()) - {"_commit_hash"}
    assert sorted(key for table in tables for key in table) == sorted(keys)


@pytest.mark.parametrize("key", ["suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "min_new_tokens"])
def test_banned_tokens_are_transformers(key, folder, model):
    greedy = model.generate(IDS[:4], max_tokens=3).tokens
    settings = {"bad_words_ids": {key: [[greedy[1]]]}, "min_new_tokens": {key: 2, "eos_token_id": [END, *greedy]}}
    edit_json(folder / "generation_config.json", **settings.get(key, {key: greedy[:2]}))
    expected = transformers.AutoModelForCausalLM.from_pretrained(folder).generate(
        torch.tensor([IDS[:4]]), max_new_tokens=8
    )
    expected = expected[0, 4:].tolist()
    assert expected[:3] != greedy
    assert gf.load(folder).generate(IDS[:4], max_tokens=len(expected), ignore_eos=True).tokens == expected


def test_a_gguf_suppresses_tokens_in_every_draw(folder, tmp_path, schedules):
    banned = list(range(0, 260, 2))
    path = write_gguf(
        folder,
        tmp_path / "tiny.gguf",
        edit=lambda writer, _: writer.add_array("tokenizer.ggml.suppress_tokens", banned),
    )
    completions = gf.load(path).generate_batch([[1], [2, 3]], max_tokens=20, temperature=3.0, seed=0, ignore_eos=True)
    assert {token % 2 for each in completions for token in each.tokens} == {1}


@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
@pytest.mark.parametrize(
    "setting", [{"num_beams": 4}, {"no_repeat_ngram_size": 3}, {"typical_p": 0.5, "do_sample": True}]
)
def test_generation_settings_that_are_not_implemented(file, setting, folder):
    (folder / "generation_config.json").unlink()
    edit_json(folder / file, **setting)
    with pytest.raises(gf.UnsupportedError, match=next(iter(setting))):
        gf.load(folder)


def test_the_checkpoints_stop_strings(folder, model):
    text = model.generate("Hello", max_tokens=30, ignore_eos=True).text
    edit_json(folder / "generation_config.json", stop_strings=text[-1])
    assert gf.load(folder).generate("Hello", max_tokens=30, ignore_eos=True).text == text[: text.index(text[-1])]


def test_gemma4s_vocabulary_always_gets_its_bos(folder):
    edit_json(
        folder / "tokenizer_config.json", added_tokens_decoder={"260": {"content": "<turn|>"}}, add_bos_token=False
    )
    assert gf.load_tokenizer(folder).encode("Hi")[0] == BOS


def as_ollama(writer, tensors):
    """The same model, as Ollama's converter has written it."""
    architecture, keys = writer.arch, writer.kv_data[0]

    def rename(names):
        keys.update({f"{architecture}.{new}": keys.pop(f"{architecture}.{old}") for old, new in names.items()})

    tensors |= {f"{prefix}.blk.0.attn_q.weight": np.ones((4, 4)) for prefix in ("v", "a", "mm")}
    if architecture == "gemma3":
        rename({"rope.freq_base": "rope.global.freq_base", "rope.freq_base_swa": "rope.local.freq_base"})
        del keys["gemma3.rope.scaling.type"], keys["gemma3.rope.scaling.factor"], keys["tokenizer.chat_template"]
        keys["gemma3.context_length"].value = 131072
    if architecture == "mistral3":
        rename(
            {
                "attention.temperature_scale": "rope.scaling_beta",
                "rope.scaling.yarn_beta_fast": "rope.scaling.beta_fast",
            }
        )
        rename({"rope.scaling.yarn_log_multiplier": "rope.scaling.mscale_all_dim"})
        keys["tokenizer.ggml.pre"].value = "default"
    if architecture == "qwen35":
        writer.add_head_count_kv([0, 0, 0, keys.pop("qwen35.attention.head_count_kv").value])
        tensors |= {name.removesuffix(".bias"): tensors.pop(name) for name in list(tensors) if "ssm_dt" in name}


@pytest.mark.parametrize("name", ["gemma3", "gemma4 edge", "ministral3", "qwen3.5"])
def test_ollamas_files(name, tiny, tmp_path):
    folder, oracle = tiny(name)
    model = gf.load(write_gguf(folder, tmp_path / "sha256-0123", edit=as_ollama), context=64)
    assert_close(model.logits(IDS), oracle_logits(oracle, IDS), 3e-3)
    prompt = model.tokenizer.decode(model.tokenizer.encode_chat([{"role": "user", "content": "Hi"}]))
    assert (
        "<start_of_turn>user\nHi<end_of_turn>\n<start_of_turn>model\n" if name == "gemma3" else "user\nHi\n"
    ) in prompt


def test_ollamas_gemma3_1b_has_no_cap_on_its_logits(tmp_path):
    oracle = tiny_model("gemma3", tmp_path, num_hidden_layers=26, final_logit_softcapping=None)

    def edit(writer, tensors):
        as_ollama(writer, tensors)
        writer.kv_data[0]["gemma3.final_logit_softcapping"].value = 30.0

    assert_close(
        gf.load(write_gguf(tmp_path, tmp_path / "blob", edit=edit), context=8).logits(IDS[:1]),
        oracle_logits(oracle, IDS[:1]),
        1e-3,
    )


@pytest.mark.parametrize("damage", [{"shape": [3]}, {"data_offsets": [8, 0]}, {"dtype": 5}, {"shape": "wide"}])
def test_a_damaged_safetensors_header(damage, folder):
    header = json.dumps({"x": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]} | damage}).encode()
    (folder / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + bytes(8))
    with pytest.raises(gf.FileError, match=r"model\.safetensors: x"):
        gf.load(folder)
