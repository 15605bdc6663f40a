"""A write replaces only what it was asked to replace."""

import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

import gpuffn as gf
from gpuffn.export.writer import write_gguf
from gpuffn.io.atomic import replacing
from gpuffn.io.hf import peft
from gpuffn.io.lora import LoRA, Pair
from gpuffn.models.registry import open_checkpoint
from tests.support import gguf_writer
from tests.support.loras import with_peft, write_gguf_lora


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_another_lora_is_replaced_only_when_asked(tiny, tmp_path):
    folder, base = tiny("llama")
    with_peft(base, tmp_path / "mine")
    oracle = with_peft(base, out := tmp_path / "other", r=2)
    write_gguf_lora(oracle, out / "converted.gguf")
    model = gf.load(folder, lora=tmp_path / "mine")
    before = contents(out)
    with pytest.raises(gf.ArgumentError, match="overwrite=True"):
        model.save_lora(out)
    assert contents(out) == before
    model.save_lora(out, overwrite=True)
    assert contents(out) != before
    model.save_lora(out)  # Nothing is lost by saving the same one again.


def test_a_lora_is_the_same_in_any_order_and_not_with_other_values(tiny, tmp_path):
    checkpoint = open_checkpoint(tiny("llama")[0])
    pairs = {
        "layers.1.mlp.up_proj": Pair(np.arange(8.0).reshape(4, 2).T, np.ones((4, 2)), 1.0),
        "layers.0.mlp.up_proj": Pair(np.ones((3, 4)), np.ones((4, 3)), 2.0),
    }
    peft.write_peft(tmp_path, LoRA("ours", pairs), checkpoint)
    stored = load_file(tmp_path / peft.WEIGHTS)["base_model.model.model.layers.1.mlp.up_proj.lora_A.weight"]
    assert stored.tolist() == [[0, 2, 4, 6], [1, 3, 5, 7]]
    peft.require_no_other_lora(tmp_path, LoRA("ours", dict(reversed(pairs.items()))), checkpoint)
    for change, file in [({"b": np.zeros((4, 3))}, peft.WEIGHTS), ({"scale": 1.0}, peft.CONFIG)]:
        other = pairs | {"layers.0.mlp.up_proj": pairs["layers.0.mlp.up_proj"]._replace(**change)}
        with pytest.raises(gf.ArgumentError, match=f"another LoRA's {file}"):
            peft.require_no_other_lora(tmp_path, LoRA("other", other), checkpoint)
    for file in (peft.WEIGHTS, peft.CONFIG):
        (tmp_path / file).write_bytes(b"[1]")
        with pytest.raises(gf.ArgumentError, match=f"another LoRA's {file}"):
            peft.require_no_other_lora(tmp_path, LoRA("ours", pairs), checkpoint)


def test_a_lora_is_never_saved_into_a_models_folder(folder, tiny, tmp_path):
    with_peft(tiny("llama")[1], tmp_path / "lora")
    (tmp_path / "packed").mkdir()
    gguf_writer.write_gguf(folder, tmp_path / "packed" / "tiny.gguf")
    model = gf.load(folder, lora=tmp_path / "lora")
    before = contents(tmp_path)
    for out in (folder, tmp_path / "packed"):
        with pytest.raises(gf.ArgumentError, match="holds a model"):
            model.save_lora(out, overwrite=True)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("overwrite", [False, True])
def test_quantize_replaces_no_part_of_a_model(overwrite, folder, tiny, tmp_path):
    blob = gguf_writer.write_gguf(folder, tmp_path / "sha256-0")
    whole = gguf_writer.write_gguf(folder, tmp_path / "whole.gguf")
    gguf_writer.write_gguf(folder, tmp_path / "split.gguf", split_max_tensors=11)
    (folder / "tokenizer.model").write_bytes(b"pieces")
    (folder / "model.safetensors").rename(tmp_path / "weights")  # The Hub's cache is made of such links.
    (folder / "model.safetensors").symlink_to(tmp_path / "weights")
    before = contents(tmp_path)
    for source, out in [
        (folder, folder / "model.safetensors"),
        (folder, tmp_path / "weights"),
        (tiny("llama")[0], folder / "config.json"),
        (tiny("llama")[0], folder / "tokenizer.model"),
        (whole, folder / ".." / "whole.gguf"),
        (blob, blob),
        (folder, tmp_path / "split-00002-of-00002.gguf"),
    ]:
        with pytest.raises(gf.ArgumentError, match="Name another file") as caught:
            write_gguf(source, out, "q8_0", overwrite)
        assert "--overwrite" not in str(caught.value)
    assert contents(tmp_path) == before


def test_what_a_killed_run_left_is_removed_and_a_live_run_is_not_harmed(tiny, tmp_path):
    (first := tmp_path / "first").mkdir()
    with replacing(first / "killed.gguf") as partial:
        partial.write_bytes(b"half")
        out = shutil.copytree(first, tmp_path / "out")  # A kill leaves these files, with no lock held.
    left = set(out.iterdir())
    write_gguf(tiny("llama")[0], out / "next.gguf", "q8_0")
    assert left and not left & set(out.iterdir())
    with replacing(out / "alive.gguf") as partial:
        partial.write_bytes(b"whole")
        write_gguf(tiny("llama")[0], out / "beside.gguf", "q8_0")
    assert (out / "alive.gguf").read_bytes() == b"whole"
    assert sorted(path.name for path in out.iterdir()) == ["alive.gguf", "beside.gguf", "next.gguf"]


def test_a_template_of_the_users_own_is_never_replaced(tiny, tmp_path):
    folder, base = tiny("llama")
    with_peft(base, tmp_path / "lora")
    (out := tmp_path / "out").mkdir()
    (out / "chat_template.jinja").write_text("{{ messages[0].content }}")
    model = gf.load(folder, lora=tmp_path / "lora")
    before = contents(out)
    with pytest.raises(gf.ArgumentError, match="that this model does not use"):
        model.save_lora(out, overwrite=True)
    with pytest.raises(gf.ArgumentError, match="that this model does not use"):
        gf.finetune(model, [{"text": "ab"}], steps=1, out=out)
    assert contents(out) == before
