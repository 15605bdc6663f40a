"""What a release wrote still opens, and gives the numbers that it gave."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

import gpuffn as gf
from tests.support import ROOT, assert_close, relative_error

RELEASE = ROOT / "tests" / "released" / "0.2.0"
RUNS = json.loads((RELEASE / "runs.json").read_bytes())
IDS = list(range(40, 57))


def resumed(folder, steps=6, **changes):
    options = RUNS["options"] | {"out": folder, "resume": True, "progress": False} | changes
    return gf.finetune(gf.load(RELEASE / "base"), folder / "data.jsonl", steps=steps, **options)


@pytest.mark.filterwarnings("error:.*checkpoint")
def test_a_released_checkpoint_resumes_to_the_releases_losses(tmp_path):
    folder = shutil.copytree(RELEASE / "plain", tmp_path / "run")
    with pytest.raises(gf.ArgumentError, match=r"trained with lr = 0\.003"):
        resumed(folder, lr=0.1)
    losses = resumed(folder)
    assert losses[:3] == RUNS["plain"]["losses"][:3]
    assert losses == pytest.approx(RUNS["plain"]["losses"], rel=1e-4)
    assert losses.held_out[6] == pytest.approx(RUNS["plain"]["held_out"], rel=1e-4)


def test_a_released_checkpoint_goes_on_with_a_notice_where_its_examples_now_give_other_tokens(tmp_path):
    folder = shutil.copytree(RELEASE / "quoting", tmp_path / "run")
    with pytest.warns(UserWarning, match="spells a special token"), pytest.warns(match="An earlier gpuffn wrote it"):
        losses = resumed(folder, steps=4)
    assert losses[:3] == RUNS["quoting"]["losses"][:3]
    assert len(losses) == 4

    # The checkpoint is now of today's version, which can tell other rows from other tokens.
    (folder / "data.jsonl").write_text('{"text": "Other"}\n' * 3)
    with pytest.raises(gf.ArgumentError, match="trained with other examples"):
        resumed(folder)


def test_a_released_lora_and_gguf_give_the_releases_logits():
    with np.load(RELEASE / "logits.npz") as stored:
        expected = dict(stored)
    with_lora = gf.load(RELEASE / "base", lora=RELEASE / "lora", precision="exact")
    assert_close(with_lora.logits(IDS)[-2:], expected["lora"], 2e-3)
    assert relative_error(expected["base"], expected["lora"]) > 2e-2
    quantized = gf.load(RELEASE / "base.gguf", precision="exact")
    assert_close(quantized.logits(IDS)[-2:], expected["gguf"], 2e-3)
    assert quantized.tokenizer.encode("zq<|im_end|>") == with_lora.tokenizer.encode("zq<|im_end|>")


def test_a_released_lora_counts_as_the_same_when_it_is_saved_again(tmp_path):
    folder = shutil.copytree(RELEASE / "lora", tmp_path / "lora")
    model = gf.load(RELEASE / "base", lora=folder)
    config = json.loads((folder / "adapter_config.json").read_bytes())
    config["base_model_name_or_path"] = str(RELEASE / "base")  # The release's base lay elsewhere.
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2))
    model.save_lora(folder)
    before = load_file(RELEASE / "lora" / "adapter_model.safetensors")
    np.testing.assert_equal(load_file(folder / "adapter_model.safetensors"), before)
