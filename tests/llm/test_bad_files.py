import json
import struct
import sys

import gguf
import pytest

import gpuffn as gf
from tests.support import run_python
from tests.support.gguf_writer import write_gguf
from tests.support.tiny_models import edit_json

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n"


def text(value):
    return struct.pack("<Q", len(value)) + value


def header(tensors, keys, rest=b""):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, keys) + rest + bytes(64)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda data: b"", "empty"),
        (lambda data: data[:1000], "truncated"),
        (lambda data: data[:-100], "truncated"),
        (lambda data: POINTER, "Git LFS pointer"),
        (lambda data: b"<!DOCTYPE html><html>", "not a GGUF file"),
        (lambda data: data[:4] + struct.pack("<I", 1) + data[8:], "version 1"),
        (lambda data: data[:4] + struct.pack("<I", 4) + data[8:], "version 4"),
        (lambda data: header(2**60, 0), "tensors is beyond"),
        (lambda data: header(0, 2**17) + data, "limit of 65,536"),
        (lambda data: header(0, 1, struct.pack("<Q", 2**62)), "header needs"),
        (lambda data: header(0, 1, text(b"k") + struct.pack("<IIQ", 9, 8, 2**40)), "array items is beyond"),
        (lambda data: header(0, 1, text(b"k") + struct.pack("<I", 9) + struct.pack("<IQ", 9, 1) * 5000), "nested"),
        (lambda data: header(0, 1, text(b"general.alignment") + struct.pack("<II", 4, 0)), "power of two"),
        (lambda data: header(1, 0, text(b"t") + struct.pack("<I", 99)), "99 axes"),
        (lambda data: header(1, 0, text(b"t") + struct.pack("<IQIQ", 1, 4, 0, 2**50)), "ends at byte"),
        (lambda data: header(1, 0, text(b"t") + struct.pack("<IQQIQ", 2, 2**40, 2**40, 0, 0)), "ends at byte"),
    ],
)
def test_a_damaged_gguf(damage, words, folder, tmp_path):
    path = write_gguf(folder, tmp_path / "tiny.gguf")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(gf.Error, match=f"tiny.gguf.*{words}"):
        gf.load(path)


def test_the_other_byte_order(folder, tmp_path):
    with pytest.raises(gf.Error, match=r"tiny\.gguf.*big-endian"):
        gf.load(write_gguf(folder, tmp_path / "tiny.gguf", endianess=gguf.GGUFEndian.BIG))


@pytest.mark.parametrize(
    ("name", "damage", "words"),
    [
        ("model.safetensors", lambda data: data[:-100], "truncated"),
        ("model.safetensors", lambda data: b"", "truncated"),
        ("model.safetensors", lambda data: struct.pack("<Q", 2**60) + data[8:], "damaged"),
        ("model.safetensors", lambda data: POINTER, "Git LFS pointer"),
        ("config.json", lambda data: data[:-10], "not valid JSON"),
        ("config.json", lambda data: b"[" * 100_000, "not valid JSON"),
        ("config.json", lambda data: b"[]", "mapping"),
        ("config.json", lambda data: data.decode().encode("utf-16"), "not UTF-8"),
        ("config.json", lambda data: json.dumps(json.loads(data) | {"num_hidden_layers": 10**9}).encode(), "1 to 1024"),
        ("generation_config.json", lambda data: b'{"eos_token_id": "two"}', "eos_token_id"),
        ("tokenizer.json", lambda data: data[:500], "damaged"),
        ("tokenizer.json", lambda data: POINTER, "Git LFS pointer"),
    ],
)
def test_a_damaged_folder(name, damage, words, folder):
    (folder / name).write_bytes(damage((folder / name).read_bytes()))
    with pytest.raises(gf.FileError, match=f"{name}.*{words}"):
        gf.load(folder).generate("Hello")


def test_an_index_cannot_reach_other_files(folder):
    (folder / "model.safetensors").rename(folder.parent / "outside.safetensors")
    edit_json(
        folder / "model.safetensors.index.json", weight_map={"model.embed_tokens.weight": "../outside.safetensors"}
    )
    with pytest.raises(gf.FileError, match="outside itself"):
        gf.load(folder)


@pytest.mark.skipif(sys.platform != "linux", reason="the cap on memory needs Linux")
@pytest.mark.parametrize("name", ["llama3", "gemma4 edge", "qwen3.5"])
@pytest.mark.large
def test_fuzzing_the_header(name, tiny, tmp_path):
    done = run_python("-m", "tests.support.fuzz_gguf", write_gguf(tiny(name)[0], tmp_path / "tiny.gguf"), 500)
    assert done.returncode == 0, done.stderr
    assert "refused" in done.stdout
