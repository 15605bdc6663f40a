"""A LoRA gives PEFT's logits, from either format and on either kind of base."""

import copy
import shutil

import numpy as np
import peft
import pytest
from safetensors.numpy import load_file, save_file

import gpuffn as gf
from tests.support import assert_close, llama_cpp, relative_error, run_cli
from tests.support.gguf_writer import write_gguf
from tests.support.loras import with_peft, write_gguf_lora
from tests.support.tiny_models import edit_json, oracle_logits

IDS = np.random.default_rng(0).integers(0, 256, 21).tolist()
ATTENTION = {"target_modules": ["q_proj", "v_proj", "o_proj"]}
PATTERNS = {
    "rank_pattern": {"layers.1.self_attn.k_proj": 3, r"^model\.layers\.0\.mlp\..*": 9},
    "alpha_pattern": {"up_proj": 20},
}
CASES = {
    "llama": PATTERNS | {"use_rslora": True},
    "llama3": {"target_modules": ["k_proj", "up_proj", "lm_head"]},
    "qwen2": ATTENTION | {"layers_to_transform": [1]},
    "phi3": {},
    "gemma4 edge": {},
    "qwen3.5": {},
    "granite": {"r": 80},
    "gpt-oss": ATTENTION,
}


def assert_like(model, oracle):
    expected = oracle_logits(oracle, IDS)
    assert_close(model.logits(IDS), expected, 3e-3)
    seen = []  # decoding takes another kernel
    model.generate(IDS[:1], max_tokens=3, ignore_eos=True, logits_hook=lambda ids, row: seen.append((ids, row.copy())))
    assert_close([row for _, row in seen], oracle_logits(oracle, seen[-1][0]), 3e-3)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", CASES)
def test_logits_are_pefts(name, tiny, tmp_path):
    folder, base = tiny(name)
    oracle = with_peft(base, tmp_path / "lora", 0.03 if name == "gemma4 edge" else 0.1, **CASES[name])
    assert relative_error(oracle_logits(base, IDS), oracle_logits(oracle, IDS)) > 0.02
    for source in (folder, write_gguf(folder, tmp_path / "base.gguf")):
        assert_like(model := gf.load(source, lora=tmp_path / "lora"), oracle)
    model.save_lora(tmp_path / "again")
    again = peft.PeftModel.from_pretrained(copy.deepcopy(base), tmp_path / "again")
    assert_close(oracle_logits(again, IDS), oracle_logits(oracle, IDS), 1e-5)


def test_a_gguf_lora_on_either_base_and_in_llama_cpp(tiny, tmp_path, schedules):
    folder, base = tiny("llama")
    oracle, as_gguf = with_peft(base, tmp_path), write_gguf(folder, tmp_path / "base.gguf")
    lora = write_gguf_lora(oracle, tmp_path / "lora.gguf")
    for source in (folder, as_gguf):
        assert_like(model := gf.load(source, lora=lora), oracle)
    ids, theirs = llama_cpp.last_logits(as_gguf, "Hello there", "--lora", lora)
    assert_close(model.logits(ids)[-1], theirs, 3e-3)


def test_the_base_stays_packed_and_is_in_the_plan(tiny, tmp_path):
    folder, base = tiny("llama")
    oracle, plain = with_peft(base, tmp_path), gf.estimate_memory(folder, quantize="q8_0").weights
    assert_close(gf.load(folder, "q8_0", lora=tmp_path).logits(IDS), oracle_logits(oracle, IDS), 0.05)
    assert plain < gf.estimate_memory(folder, quantize="q8_0", lora=tmp_path).weights < 1.6 * plain


def test_a_peft_folder_brings_its_base_and_its_template(tiny, tmp_path):
    folder, base = tiny("llama")
    oracle = with_peft(base, lora := tmp_path / "lora")
    edit_json(lora / "adapter_config.json", base_model_name_or_path=str(folder))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(folder / name, lora)
    edit_json(lora / "tokenizer_config.json", chat_template="{{ messages[0].content }}!")
    assert_like(model := gf.load(lora), oracle)
    assert model.tokenizer.decode(model.tokenizer.encode_chat([{"role": "user", "content": "Hi"}])) == "Hi!"
    with pytest.raises(gf.ArgumentError, match="takes one LoRA"):
        gf.load(lora, lora=lora)
    merged = tmp_path / "out.gguf"
    assert run_cli("quantize", lora, merged, "--type", "f32").returncode == 0
    assert_like(gf.load(merged), oracle)
    for named, words in [(str(lora), "on top of another"), ("/nowhere", "its base is missing")]:
        edit_json(lora / "adapter_config.json", base_model_name_or_path=named)
        with pytest.raises(gf.Error, match=words):
            gf.load(lora)


@pytest.mark.parametrize(
    "setting",
    [
        {"use_dora": True},
        {"peft_type": "IA3"},
        {"bias": "all"},
        {"modules_to_save": ["norm"]},
        {"init_lora_weights": "pissa"},
        {"alora_invocation_tokens": [1]},
        {"layer_replication": [[0, 1]]},
        {"from_a_later_peft": 3},
    ],
    ids=str,
)
def test_what_is_not_implemented_is_refused_by_name(setting, tiny, tmp_path):
    with_peft(tiny("llama")[1], tmp_path)
    edit_json(tmp_path / "adapter_config.json", **setting)
    with pytest.raises(gf.UnsupportedError, match=next(iter(setting))):
        gf.load(tiny("llama")[0], lora=tmp_path)


def test_a_lora_that_does_not_fit_is_refused(tiny, tmp_path):
    oracle, path = with_peft(tiny("llama")[1], tmp_path), tmp_path / "adapter_model.safetensors"
    with pytest.raises(gf.FileError, match=r"does not fit.*layers\.0\.self_attn\.\w_proj"):
        gf.load(tiny("qwen3")[0], lora=tmp_path)
    with pytest.raises(gf.UnsupportedError, match="alora"):
        gf.load(
            tiny("llama")[0],
            lora=write_gguf_lora(oracle, tmp_path / "a.gguf", **{"adapter.alora.invocation_tokens": "x"}),
        )
    tensors = load_file(path)
    first = next(iter(tensors))
    for changed, words in [
        ({name.replace("layers.1", "layers.7"): each for name, each in tensors.items()}, "layers.7"),
        (tensors | {first: tensors[first] * np.nan}, "NaN"),
        ({first: tensors[first]}, "must have factors"),
        (tensors | {"base_model.model.model.embed_tokens.lora_embedding_A": tensors[first]}, "lora_embedding_A"),
        ({}, "changes none"),
    ]:
        save_file(changed, path)
        with pytest.raises(gf.Error, match=words):
            gf.load(tiny("llama")[0], lora=tmp_path)
    save_file(tensors, path)
    edit_json(tmp_path / "adapter_config.json", r=5)
    with pytest.raises(gf.FileError, match="has the rank 4"):
        gf.load(tiny("llama")[0], lora=tmp_path)
