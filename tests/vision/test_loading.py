"""Which tower a model gets, and the memory that it takes."""

import shutil

import numpy as np
import peft
import pytest
import transformers

import gpuffn as gf
from gpuffn.export.writer import write_gguf
from gpuffn.llm.loading import make_plan
from tests.support import assert_close
from tests.support.tiny_models import edit_json, tiny_model
from tests.support.towers import common, gemma3, smolvlm
from tests.support.towers.common import answered, picture, user

CHAT = [user(picture(50, 31), "Well?")]


def assert_blind(model, reason):
    assert not model.sees_images
    with pytest.raises(gf.ArgumentError, match=f"cannot see images: .*{reason}"):
        model.chat(CHAT)
    assert model.chat([user("Hello")], max_tokens=1).tokens


@pytest.fixture
def gguf(seeing, tmp_path):
    write_gguf(seeing("smolvlm")[0], path := tmp_path / "Tiny-VLM-Q8_0.gguf", "f32")
    return path


def test_an_image_for_a_model_that_cannot_see_is_an_error(seeing, gguf, tmp_path):
    tiny_model("llama", folder := tmp_path / "text")
    assert_blind(gf.load(folder), "it has no vision tower")
    assert_blind(gf.load(gguf), "no mmproj file is beside it")
    assert_blind(gf.load(seeing("smolvlm")[0], vision=False), "loaded without its vision tower")
    with pytest.raises(gf.Error, match="has an image"):
        gf.finetune(gf.load(folder), [{"messages": [*CHAT, {"role": "assistant", "content": "A cat."}]}], steps=1)
    with pytest.raises(gf.ArgumentError, match="as parts of its content"):
        gf.load(folder).chat([{"role": "user", "content": "Well?", "images": ["AAAA"]}])


def test_a_tower_that_cannot_be_loaded_leaves_the_text_model(seeing, tmp_path):
    folder = shutil.copytree(seeing("gemma3")[0], tmp_path / "model")
    edit_json(folder / "processor_config.json", image_processor={"do_resize": False})
    assert_blind(gf.load(folder), "do_resize = False is not implemented")
    (folder / "processor_config.json").unlink()
    assert_blind(gf.load(folder), r"preprocessor_config\.json is missing")


def test_which_mmproj_a_gguf_takes(seeing, gguf, tmp_path):
    folder, oracle = seeing("smolvlm")
    other = gemma3.write_mmproj(seeing("gemma3")[0], tmp_path / "mmproj-gemma-f16.gguf")
    assert_blind(gf.load(gguf), "the vision tower of another model")
    with pytest.raises(gf.FileError, match="the vision tower of another model"):
        gf.load(gguf, vision=other)

    plain = smolvlm.write_mmproj(folder, tmp_path / "mmproj-F16.gguf")
    (tmp_path / "mmproj-F32.gguf").write_bytes(b"The same tower in another dtype is not read.")
    assert gf.load(gguf).sees_images
    shutil.copy(plain, tmp_path / "mmproj-Another-VLM-f16.gguf")
    assert_blind(gf.load(gguf), "2 mmproj files")
    assert_close(answered(gf.load(gguf, vision=plain), CHAT)[0], oracle.logits(CHAT), 3e-3)
    shutil.copy(plain, tmp_path / "mmproj-Tiny-VLM-bf16.gguf")
    assert gf.load(gguf).sees_images

    tiny_model("llama", text := tmp_path / "text")
    write_gguf(text, tmp_path / "unrelated.gguf", "f32")
    assert_blind(gf.load(tmp_path / "unrelated.gguf"), "the vision tower of another model")


def test_an_older_mmproj_with_its_mlp_named_backwards(seeing, gguf, tmp_path, monkeypatch):
    folder, oracle = seeing("smolvlm")
    write_tower = common.write_tower

    def backwards(folder, path, projector, tensors, add_keys):
        renamed = {
            name.replace("fc1", "fc_").replace("fc2", "fc1").replace("fc_", "fc2"): each
            for name, each in tensors.items()
        }
        return write_tower(folder, path, projector, renamed, add_keys)

    monkeypatch.setattr(common, "write_tower", backwards)
    smolvlm.write_mmproj(folder, tmp_path / "mmproj.gguf")
    assert_close(answered(gf.load(gguf), CHAT)[0], oracle.logits(CHAT), 3e-3)


@pytest.mark.parametrize("trains_the_tower", [False, True])
def test_a_lora_is_never_half_applied_to_an_image(trains_the_tower, seeing, tmp_path):
    folder, oracle = seeing("smolvlm")
    base = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    adapted = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["q_proj"]))
    for name, values in adapted.named_parameters():
        if "lora_B" in name and (trains_the_tower or "text_model" in name):
            values.data.copy_(values.new_tensor(np.random.default_rng(0).normal(size=values.shape) / 8))
    adapted.save_pretrained(tmp_path)
    model = gf.load(folder, lora=tmp_path)
    if trains_the_tower:
        assert_blind(model, "its LoRA also changes the vision tower")
    else:
        assert_close(answered(model, CHAT)[0], oracle._replace(model=adapted.eval()).logits(CHAT), 3e-3)

    named = gf.load(folder, lora={"own": tmp_path})
    assert named.prepare(CHAT, {}).images
    if trains_the_tower:
        with pytest.raises(gf.ArgumentError, match="its LoRA also changes the vision tower"):
            named.chat(CHAT, lora="own")
    else:
        assert_close(answered(named, CHAT, lora="own")[0], answered(model, CHAT)[0], 3e-3)


def test_the_plan_counts_the_tower(seeing, device):
    folder, _ = seeing("gemma3")
    with_tower, without = (gf.estimate_memory(folder, context=64, vision=each) for each in (True, False))
    assert with_tower.weights > without.weights
    assert with_tower.scratch > without.scratch

    gf.load(folder, context=64).close()  # The first load checks the adapter.
    planned = make_plan(folder, like=device).estimate(64)
    before = device.allocated_bytes
    model = gf.load(folder, context=64)
    model.chat(CHAT, max_tokens=2)
    assert planned.weights < device.allocated_bytes - before <= planned.total


def test_text_runs_the_same_shaders_with_a_tower_as_without(seeing):
    models = [gf.load(seeing("gemma3")[0], vision=each) for each in (True, False)]
    for tokens in (1, 40):
        with_tower, without = ([each.wgsl for each in model.shaders(tokens)] for model in models)
        assert with_tower == without


def test_a_profile_shows_the_tower(seeing):
    model = gf.load(seeing("gemma3")[0])
    with model.profile() as profile:
        model.chat(CHAT, max_tokens=1)
    assert "vision_qkv" in str(profile)
