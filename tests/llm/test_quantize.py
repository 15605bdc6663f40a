"""`gpuffn quantize`. llama.cpp and transformers read what it writes."""

import json

import gguf
import numpy as np
import pytest
import tokenizers

import gpuffn as gf
from gpuffn.export.writer import write_gguf
from gpuffn.io.tensors import StoredTensor
from tests.support import SMOLLM2, assert_close, gguf_writer, llama_cpp, run_cli, run_cli_with_bars
from tests.support.tiny_models import MODELS, edit_json, oracle_logits, tiny_model

PROMPT = "The quick brown fox jumps over the lazy dog, twice."
WINDOWS_THAT_GGUF_LACKS = ("mistral", "ministral", "qwen2 sliding")


@pytest.mark.parametrize("name", [name for name in MODELS if name not in WINDOWS_THAT_GGUF_LACKS])
def test_every_family(name, tiny, tmp_path):
    folder, oracle = tiny(name)
    write_gguf(folder, path := tmp_path / "tiny.gguf", "f32")
    ids, theirs = llama_cpp.last_logits(path, PROMPT[:7] if name == "phi3" else PROMPT)  # it applies no window there
    assert_close(theirs, oracle_logits(oracle, ids)[-1], 3e-3)


def test_a_window_that_gguf_lacks_becomes_the_context(tiny, tmp_path):
    write_gguf(tiny("mistral")[0], path := tmp_path / "tiny.gguf", "f32")
    assert gf.load(path).context == 7


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("gemma3", {"query_pre_attn_scalar": 70}, "heads.0.scale"),
        ("qwen3 moe", {"norm_topk_prob": False}, "renormalize"),
    ],
)
def test_a_setting_that_gguf_would_lose_is_refused(name, changes, words, tmp_path):
    tiny_model(name, tmp_path, **changes)
    before = set(tmp_path.iterdir())
    with pytest.raises(gf.UnsupportedError, match=words):
        write_gguf(tmp_path, tmp_path / "tiny.gguf", "f32")
    assert set(tmp_path.iterdir()) == before


@pytest.mark.large
def test_the_real_model_gives_llama_cpp_the_same_greedy_text(tmp_path):
    done = run_cli_with_bars("quantize", SMOLLM2, path := tmp_path / "smol.gguf", "--type", "q4_k")
    assert done.returncode == 0, done.stderr
    assert "Quantizing to q4_k" in done.stderr
    ours, theirs = (
        {each.name: each.tensor_type for each in gguf.GGUFReader(file).tensors}
        for file in (path, llama_cpp.smollm2_gguf())
    )
    assert ours == theirs
    prompt = "1, 2, 3, 4, 5, 6,"
    assert gf.load(path).generate(prompt, max_tokens=16).text == llama_cpp.greedy_text(path, prompt, 16)


@pytest.mark.parametrize("kind", ["folder", "gguf"])
@pytest.mark.large
def test_a_file_holds_what_quantizing_at_load_gives(kind, tmp_path):
    tiny_model("granite moe", tmp_path, hidden_size=256, intermediate_size=256)
    edit_json(tmp_path / "generation_config.json", do_sample=True, temperature=0.5, top_k=7, eos_token_id=[3, 4])
    source = tmp_path if kind == "folder" else gguf_writer.write_gguf(tmp_path, tmp_path / "f32.gguf")
    write_gguf(source, path := tmp_path / "packed.gguf", "q4_k")
    types = {each.name: each.tensor_type.name for each in gguf.GGUFReader(path).tensors}
    assert [types[f"blk.1.ffn_{name}.weight"] for name in ("gate_inp", "up_exps", "down_exps")] == [
        "F32",
        "Q4_K",
        "Q6_K",
    ]
    written, loaded = gf.load(path), gf.load(source, "q4_k")
    assert_close(written.logits(range(40)), loaded.logits(range(40)), 1e-3)
    assert written.generate("a", seed=1, max_tokens=20) == loaded.generate("a", seed=1, max_tokens=20)


def test_a_sentencepiece_vocabulary(folder):
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁the", "he", "▁t", "th", "▁the"]
    merges = [("h", "e"), ("▁", "t"), ("t", "h"), ("▁t", "he")]
    model = tokenizers.models.BPE(
        {piece: index for index, piece in enumerate(pieces)}, merges, unk_token="<unk>", byte_fallback=True
    )
    tiny_model("llama", folder, vocab_size=len(pieces) + 2, bos_token_id=1, eos_token_id=2)
    core = tokenizers.Tokenizer(model)
    core.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    core.add_special_tokens(pieces[:3])
    core.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"bos_token": "<s>", "eos_token": "</s>", "add_bos_token": True})
    )
    write_gguf(folder, path := folder / "tiny.gguf", "f32")
    assert llama_cpp.last_logits(path, "the teeth, é")[0] == [1, *core.encode("the teeth, é").ids]


def test_nothing_is_overwritten_unasked_and_no_half_file_is_left(folder, tmp_path, monkeypatch):
    (out := tmp_path / "out").mkdir()
    (path := out / "tiny.gguf").write_bytes(b"mine")
    done = run_cli("quantize", folder, path)
    assert (done.returncode, "--overwrite" in done.stderr) == (1, True)

    def interrupted(stored, *arguments):
        if "layers.1" in stored.name:
            raise KeyboardInterrupt
        return read_as(stored, *arguments)

    read_as = StoredTensor.read_as
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(StoredTensor, "read_as", interrupted)
        write_gguf(folder, path, "q8_0", overwrite=True)
    assert [each.read_bytes() for each in out.iterdir()] == [b"mine"]
    with pytest.raises(gf.FileError, match="Cannot write"):
        write_gguf(folder, out / "missing" / "tiny.gguf", "q8_0")
    write_gguf(folder, path, "q8_0", overwrite=True)
    assert np.isfinite(gf.load(path).logits([1])).all()
