"""Files as they come."""

import shutil

import gguf
import numpy as np
import pytest
import torch
import transformers

import gpuffn as gf
from gpuffn.io.gguf.header import read_header
from tests.support import assert_close, llama_cpp
from tests.support.gguf_writer import write_gguf
from tests.support.tiny_models import oracle_logits, tiny_model

IDS = list(range(3, 20))


def test_the_header_is_what_the_gguf_package_reads(folder, tmp_path):
    def edit(writer, tensors):
        writer.add_custom_alignment(64)
        writer.add_array("nested", [[1, 2], [3]])
        for kind, value in {
            "int8": -3,
            "uint16": 9,
            "int64": -(2**40),
            "float64": 0.1,
            "bool": True,
            "string": "é",
        }.items():
            getattr(writer, f"add_{kind}")(kind, value)

    reader = gguf.GGUFReader(path := write_gguf(folder, tmp_path / "tiny.gguf", edit=edit))
    with path.open("rb") as file:
        header = read_header(file, "tiny")
    assert header.metadata.pop("nested") == [[1, 2], [3]]
    assert header.metadata == {
        key: field.contents() for key, field in reader.fields.items() if key != "nested" and key[:5] != "GGUF."
    }
    assert header.tensors == {each.name: (each.data.shape, "f32", each.data_offset) for each in reader.tensors}


def test_a_split_gguf_opens_from_any_shard(folder, model, tmp_path):
    write_gguf(folder, tmp_path / "tiny.gguf", split_max_tensors=8)
    shards = sorted(tmp_path.glob("*.gguf"))
    assert gguf.GGUFReader(shards[2]).tensors[-1].name == "output.weight"
    for source in (shards[1], tmp_path):
        assert_close(gf.load(source).logits(IDS), model.logits(IDS), 1e-3)
    with pytest.raises(gf.FileError, match="one of 3 shards"):
        gf.load(shutil.copy(shards[0], folder / "renamed.gguf"))
    shards[2].unlink()
    with pytest.raises(FileNotFoundError, match=shards[2].name):
        gf.load(shards[1])


def test_safetensors_in_shards(tiny, model, tmp_path):
    folder = tmp_path / "модель 模型 with spaces"
    tiny("llama")[1].save_pretrained(folder, max_shard_size="100KB")
    shards = sorted(folder.glob("*.safetensors"))
    (folder / "consolidated.safetensors").write_bytes(b"stale")
    (folder / "config.json").write_bytes(
        b"\xef\xbb\xbf" + (folder / "config.json").read_bytes().replace(b"\n", b"\r\n")
    )
    assert np.array_equal(gf.load(str(folder)).logits(IDS), model.logits(IDS))
    shards[-1].unlink()
    with pytest.raises(FileNotFoundError, match=shards[-1].name):
        gf.load(folder)


@pytest.mark.parametrize("kind", ["Q4_0", "Q4_1", "Q5_1", "Q2_K", "Q3_K_M", "Q5_K_M", "IQ4_NL", "IQ4_XS"])
@pytest.mark.large
def test_what_llama_quantize_writes(kind, tmp_path):
    tiny_model("llama", tmp_path, hidden_size=256, intermediate_size=256, num_hidden_layers=1)
    llama_cpp.run("llama-quantize", write_gguf(tmp_path, tmp_path / "f32.gguf"), tmp_path / "packed.gguf", kind)
    oracle = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file="packed.gguf", dtype=torch.float32)
    assert_close(gf.load(tmp_path / "packed.gguf").logits(IDS[:1]), oracle_logits(oracle, IDS[:1]), 3e-3)


@pytest.mark.parametrize(("hidden", "tied"), [(256, False), (96, True)])
def test_q4_k_is_llama_cpps_mix(hidden, tied, tmp_path):
    tiny_model(
        "llama", tmp_path, hidden_size=hidden, intermediate_size=256, num_hidden_layers=9, tie_word_embeddings=tied
    )
    llama_cpp.run("llama-quantize", write_gguf(tmp_path, tmp_path / "f32.gguf"), tmp_path / "packed.gguf", "Q4_K_M")
    expected = gf.estimate_memory(tmp_path / "packed.gguf").weights
    assert gf.estimate_memory(tmp_path, quantize="q4_k").weights == expected
    assert gf.estimate_memory(tmp_path / "packed.gguf", quantize="q4_k").weights == expected


def test_quantizing_at_load(tiny, model):
    packed = gf.load(tiny("llama")[0], quantize="q8_0")
    assert_close(packed.logits(IDS), model.logits(IDS), 0.05)
    assert packed.plan.estimate().weights < 0.35 * model.plan.estimate().weights
    with pytest.raises(ValueError, match="quantize must be one of"):
        gf.load(tiny("llama")[0], quantize="q3")


def test_a_dtype_that_is_not_implemented_is_named(folder, tmp_path):
    def edit(writer, tensors):
        del tensors["blk.0.ffn_up.weight"]
        writer.add_tensor("blk.0.ffn_up.weight", np.zeros((96, 80), np.uint8), raw_dtype=gguf.GGMLQuantizationType.Q8_1)

    with pytest.raises(gf.UnsupportedError, match=r"blk\.0\.ffn_up\.weight has the dtype q8_1"):
        gf.load(write_gguf(folder, tmp_path / "tiny.gguf", edit=edit))
    with pytest.raises(gf.Error, match="expert"):
        gf.load(write_gguf(folder, tmp_path / "tiny.gguf", edit=lambda writer, _: writer.add_expert_count(8)))


def test_pickles_are_never_loaded(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    for source in (folder, folder / "pytorch_model.bin"):
        with pytest.raises(gf.UnsupportedError, match=r"(?i)pickled"):
            gf.load(source)


@pytest.mark.parametrize("source", ["missing.gguf", "models/missing.gguf", "./a/b", "/no/such/folder", "x" * 5000])
def test_a_missing_file(source):
    with pytest.raises(gf.MissingFileError, match=r"not a file or a folder"):
        gf.load(source)
