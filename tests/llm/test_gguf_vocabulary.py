"""llama.cpp reads the vocabulary that `gpuffn quantize` writes as `tokenizers` reads its source."""

import json

import gguf
import numpy as np
import pytest
import tokenizers
import torch

import gpuffn as gf
from gpuffn.export.writer import write_gguf
from tests.support import llama_cpp
from tests.support.tiny_encoders import tiny_reranker
from tests.support.tiny_models import SPECIALS, tiny_model

TEXT = "the  teeth\n\n   then zq abc é"
GEMMA_SPECIALS = ["<pad>", "<eos>", "<bos>", "<unk>"]
GEMMA_REPLY_MARKERS = ['<|"|>', "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<tool_response|>"]
GPT_OSS_SPLIT = "|".join(
    [
        r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
        r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
        r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ]
)


def written(core, name, folder, **config):
    """The GGUF of a tiny model with this tokenizer."""
    tiny_model(name, folder, vocab_size=core.get_vocab_size(), bos_token_id=None, eos_token_id=None)
    core.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    write_gguf(folder, path := folder / "tiny.gguf", "f32")
    return path


def assert_same_ids(path, core):
    expected = core.encode(TEXT).ids
    assert json.loads(llama_cpp.run("llama-tokenize", "-m", path, "-p", TEXT, "--ids", "--no-bos")) == expected
    tokenizer = gf.load_tokenizer(path)
    assert tokenizer.encode(TEXT, add_bos=False) == expected
    assert tokenizer.decode(expected) == TEXT


def token_types(path):
    fields = gguf.GGUFReader(path).fields
    tokens = fields["tokenizer.ggml.tokens"].contents()
    types = fields["tokenizer.ggml.token_type"].contents()
    return {token: gguf.TokenType(kind).name for token, kind in zip(tokens, types, strict=True)}


def gemma_tokenizer():
    """Its runs of white space are added tokens, which merges make too."""
    merges = [("▁▁", "▁"), ("▁", "▁"), ("\n", "\n"), ("h", "e"), ("▁", "t"), ("▁t", "he")]
    pieces = [*GEMMA_SPECIALS, *(f"<0x{byte:02X}>" for byte in range(256)), *"▁\nthe", *map("".join, merges)]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    core.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    core.add_special_tokens(GEMMA_SPECIALS)
    core.add_tokens([tokenizers.AddedToken(each, normalized=False) for each in ("▁▁", "▁▁▁", "\n\n", "<unused0>")])
    return core


def byte_tokenizer(words, merges, **options):
    pieces = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), *words]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, **options))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.add_special_tokens(SPECIALS)
    return core


def test_gemma_3s_runs_of_spaces(tmp_path):
    core = gemma_tokenizer()
    path = written(core, "gemma3", tmp_path, bos_token="<bos>", eos_token="<eos>")
    assert_same_ids(path, core)
    types = token_types(path)
    assert [types["  "], types["<unused0>"]] == ["USER_DEFINED", "CONTROL"]


def test_llama_cpp_shows_the_markers_of_gemma_4s_replies(tmp_path):
    core = gemma_tokenizer()
    core.add_special_tokens(["<|turn>", "<turn|>", *GEMMA_REPLY_MARKERS])
    path = written(core, "gemma4", tmp_path, bos_token="<bos>", eos_token="<eos>")
    types = token_types(path)
    assert {types[marker] for marker in GEMMA_REPLY_MARKERS} == {"USER_DEFINED"}
    assert types["<|turn>"] == "CONTROL"
    assert_same_ids(path, core)
    for token, shown in [('<|"|>', '<|"|>'), ("▁▁", "  ")]:
        forced = "-n", 1, "--logit-bias", f"{core.token_to_id(token)}+100", "-no-cnv", "-c", 256, "-t", 1
        assert f"the{shown}" in llama_cpp.completion(path, "the", *forced)


def test_gpt_oss_takes_whole_words_first(tmp_path):
    core = byte_tokenizer(["zq", "xyz"], [("z", "q")], ignore_merges=True)
    split = tokenizers.pre_tokenizers.Split(tokenizers.Regex(GPT_OSS_SPLIT), "isolated")
    to_bytes = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.pre_tokenizer = tokenizers.pre_tokenizers.Sequence([split, to_bytes])
    path = written(core, "llama", tmp_path)
    assert gguf.GGUFReader(path).fields["tokenizer.ggml.pre"].contents() == "gpt-4o"
    assert_same_ids(path, core)
    assert gf.load_tokenizer(path).encode("xyz") == [core.token_to_id("xyz")]


def test_a_vocabulary_with_no_merges(tmp_path):
    core = byte_tokenizer([], [])
    core.add_tokens(["<|fim_prefix|>", "<think>"])
    path = written(core, "llama", tmp_path)
    write_gguf(path, again := tmp_path / "again.gguf", "q8_0")
    assert_same_ids(again, core)
    types = token_types(path)
    assert [types["<|fim_prefix|>"], types["<think>"]] == ["CONTROL", "USER_DEFINED"]


@pytest.mark.parametrize("name", ["bert", "xlm-roberta"])
def test_llama_cpp_frames_a_rerankers_pair_as_transformers_does(name, tmp_path):
    oracle = tiny_reranker(name, tmp_path)
    caveats = write_gguf(tmp_path, path := tmp_path / "tiny.gguf", "f32")
    ids = oracle.tokenizer("the cat", "sea in winter", return_tensors="pt").input_ids
    with torch.no_grad():
        expected = oracle.model(ids).logits[0].numpy()  # llama.cpp gives every token the first type.
    np.testing.assert_allclose([llama_cpp.reranker_score(path, "the cat", "sea in winter")], expected, atol=5e-3)
    assert ["token types" in each for each in caveats] == ([True] if name == "bert" else [])
