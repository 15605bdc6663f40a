"""PEFT reads the LoRAs that we save, and we read those that other trainers save."""

import copy

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import gpuffn as gf
from gpuffn.export.writer import write_gguf
from tests.support import assert_close, gguf_writer, relative_error
from tests.support.loras import with_peft
from tests.support.tiny_models import edit_json, oracle_logits, randomized, tiny_config, tiny_model, write_tokenizer

IDS = np.random.default_rng(0).integers(0, 256, 21).tolist()
SMALL = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
MULTIMODAL = {
    "gemma3": ("Gemma3", SMALL | {"num_attention_heads": 1, "image_size": 32}),
    "gemma4 edge": ("Gemma4", SMALL | {"position_embedding_size": 4}),
    "ministral3": ("Mistral3", SMALL | {"num_attention_heads": 1}),
    "qwen3.5": (
        "Qwen3_5",
        {"hidden_size": 8, "intermediate_size": 8, "depth": 1, "num_heads": 1, "out_hidden_size": 64},
    ),
}
TEXT_TARGETS = r"model\.language_model\.layers\..*\.(q|v|o|up|down)_proj"
EMBEDDING = "base_model.model.model.embed_tokens.weight"


def multimodal(name, folder):
    family, vision = MULTIMODAL[name]
    config = getattr(transformers, f"{family}Config")(
        text_config=tiny_config(name, pad_token_id=0), vision_config=vision
    )
    model = randomized(getattr(transformers, f"{family}ForConditionalGeneration")(config))
    model.save_pretrained(folder)
    write_tokenizer(folder)
    return model


def assert_peft_applies(saved, base, oracle):
    again = peft.PeftModel.from_pretrained(copy.deepcopy(base), saved)
    assert_close(oracle_logits(again, IDS), oracle_logits(oracle, IDS), 1e-5)


@pytest.mark.filterwarnings("error:.*missing adapter keys")
@pytest.mark.parametrize("name", MULTIMODAL)
def test_peft_applies_what_was_saved_on_a_multimodal_base(name, tiny, tmp_path):
    base = multimodal(name, folder := tmp_path / "base")
    oracle = with_peft(base, tmp_path / "lora", target_modules=TEXT_TARGETS)
    assert relative_error(oracle_logits(base, IDS), oracle_logits(oracle, IDS)) > 0.02
    write_gguf(folder, packed := tmp_path / "base.gguf", "f32")
    for source in (folder, packed):
        gf.load(source, lora=tmp_path / "lora").save_lora(saved := tmp_path / f"from {source.name}")
        assert_peft_applies(saved, base, oracle)
    with pytest.raises(ValueError, match="not found in the base model"):  # It must not silently apply nothing.
        peft.PeftModel.from_pretrained(copy.deepcopy(tiny(name)[1]), saved)


def test_a_gguf_from_elsewhere_is_known_to_be_multimodal_by_its_image_token(tiny, tmp_path):
    def with_image_token(writer, tensors):
        writer.kv_data[0]["tokenizer.ggml.tokens"].value[-2] = "<|image|>"

    packed = gguf_writer.write_gguf(tiny("gemma4 edge")[0], tmp_path / "base.gguf", edit=with_image_token)
    base = multimodal("gemma4 edge", tmp_path / "base")
    oracle = with_peft(base, tmp_path / "lora", target_modules=TEXT_TARGETS)
    gf.load(packed, lora=tmp_path / "lora").save_lora(tmp_path / "saved")
    assert_peft_applies(tmp_path / "saved", base, oracle)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", ["llama", "llama3"])
def test_copies_of_the_embedding_and_head_load_unless_they_were_changed(name, tiny, tmp_path):
    folder, base = tiny(name)
    oracle = with_peft(base, lora := tmp_path / "lora")
    oracle.save_pretrained(lora, save_embedding_layers=True)
    assert_close(gf.load(folder, lora=lora).logits(IDS), oracle_logits(oracle, IDS), 3e-3)

    write_gguf(folder, packed := tmp_path / "base.gguf", "q5_0")
    path = lora / "adapter_model.safetensors"
    tensors = {key: values.clone() for key, values in load_file(path).items()}
    table = tensors[EMBEDDING]
    save_file(tensors | {EMBEDDING: table[:-1].to(torch.bfloat16)}, path)  # Resizing drops a vocabulary's padding.
    for source in (folder, packed):
        gf.load(source, lora=lora)

    one_row = torch.arange(len(table))[:, None] == 100
    for source, changed in [
        (folder, table * (1 + 0.02 * one_row)),
        (packed, table * ~one_row),
        (folder, torch.cat([table, table[:1]])),
    ]:
        save_file(tensors | {EMBEDDING: changed}, path)
        with pytest.raises(gf.UnsupportedError, match=r"changes .*embed_tokens"):
            gf.load(source, lora=lora)


@pytest.mark.parametrize(
    "setting",
    [
        {"unsloth_training_method": "qlora", "unsloth_load_in_4bit": True},
        {"task_type": "SEQ_2_SEQ_LM"},
        {"task_type": "FEATURE_EXTRACTION"},
        {"fan_in_fan_out": True},
    ],
    ids=str,
)
def test_a_setting_that_changes_nothing_is_no_obstacle(setting, tiny, tmp_path):
    folder, base = tiny("llama")
    oracle = with_peft(base, tmp_path)
    edit_json(tmp_path / "adapter_config.json", **setting)
    assert_close(gf.load(folder, lora=tmp_path).logits(IDS), oracle_logits(oracle, IDS), 3e-3)


def test_a_base_from_bitsandbytes_names_the_one_to_load(tmp_path):
    packed = tmp_path / "Tiny-unsloth-bnb-4bit"
    with_peft(tiny_model("llama", packed), lora := tmp_path / "lora")
    edit_json(packed / "config.json", quantization_config={"quant_method": "bitsandbytes", "load_in_4bit": True})
    for named in (packed, tmp_path / "elsewhere" / "Tiny-bnb-4bit"):
        edit_json(lora / "adapter_config.json", base_model_name_or_path=str(named))
        with pytest.raises(gf.Error, match=r"probably \S*Tiny, .*as its lora"):
            gf.load(lora)
