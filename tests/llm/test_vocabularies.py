"""The real vocabularies of GPT-2 and MPNet, whose folders leave some things to transformers' classes."""

import json

import gguf
import huggingface_hub
import pytest
import transformers

import gpuffn as gf
from gpuffn.models.registry import open_checkpoint
from gpuffn.text.vocabularies.writing import vocabulary_keys
from tests.support import llama_cpp

GPT2 = "openai-community/gpt2"
MPNET = "sentence-transformers/all-mpnet-base-v2"
TEXTS = ["Hello, World! It's 12345 o'CLOCK.\n\n  naïve 日本語 🦩", " a<|endoftext|>b", "one <mask> two</s>", ""]


def tokenizer_files(repository):
    return huggingface_hub.snapshot_download(repository, allow_patterns=["tokenizer*.json", "config.json", "special*"])


@pytest.mark.parametrize("repository", [GPT2, MPNET])
def test_ids_and_special_tokens_are_those_of_transformers(repository):
    folder = tokenizer_files(repository)
    oracle = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer = gf.load_tokenizer(folder)
    assert [tokenizer.encode(text) for text in TEXTS] == [oracle(text).input_ids for text in TEXTS]
    assert tokenizer.encode("the cat", "the sea") == oracle("the cat", "the sea").input_ids
    assert (tokenizer.bos_id, tokenizer.eos_id) == (oracle.bos_token_id, oracle.eos_token_id)


def test_gpt2s_vocabulary_goes_through_a_gguf(tmp_path):
    folder = tokenizer_files(GPT2)
    oracle = transformers.AutoTokenizer.from_pretrained(folder)
    keys = vocabulary_keys(open_checkpoint(folder), "gpt2", len(oracle))
    assert keys["tokenizer.ggml.pre"] == "gpt-2"
    path = tmp_path / "vocabulary.gguf"
    writer = gguf.GGUFWriter(path, "gpt2")
    for key, value in keys.items():
        if value is not None:
            value_type = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, value_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()

    tokenizer = gf.load_tokenizer(path)
    expected = [oracle(text).input_ids for text in TEXTS]
    assert [tokenizer.encode(text) for text in TEXTS] == expected
    assert tokenizer.decode(expected[0]) == TEXTS[0]
    assert tokenizer.end_ids == {oracle.eos_token_id}
    assert json.loads(llama_cpp.run("llama-tokenize", "-m", path, "-p", TEXTS[0], "--ids")) == expected[0]
