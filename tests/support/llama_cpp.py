"""llama.cpp as an oracle, and the real model. `make test` installs llama.cpp where micromamba is at hand."""

import ctypes
import functools
import json
import os
import re
import subprocess
import tempfile
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401 (teaches NumPy bfloat16)
import numpy as np
import pytest
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file

from tests.support import ROOT, SMOLLM2, run_cli
from tests.support.oracles import ggml_type

PREFIX = Path(os.environ.get("LLAMA_CPP", ROOT / ".cache" / "llama.cpp"))


def installed(pattern):
    if not (found := sorted(PREFIX.glob(pattern))):
        pytest.skip(f"llama.cpp is not in {PREFIX}: install micromamba, or set LLAMA_CPP to a prefix that has it")
    return found[0]


def run(tool, *arguments, **environment):
    command = [installed(f"bin/{tool}"), *map(str, arguments)]
    done = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", env=os.environ | environment
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def ggml_quantize(values, dtype):
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[ggml_type(dtype)]
    padded = np.pad(np.asarray(values, np.float32), ((0, 0), (0, -values.shape[1] % block_size)))
    blocks = np.empty((len(padded), padded.shape[1] // block_size * block_bytes), np.uint8)
    quantize = ctypes.CDLL(str(installed("lib/libggml-base.*"))).ggml_quantize_chunk
    quantize.argtypes = [ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, *[ctypes.c_int64] * 3, ctypes.c_void_p]
    quantize(ggml_type(dtype), padded.ctypes.data, blocks.ctypes.data, 0, *padded.shape, None)
    return blocks


def ggml_values(blocks, dtype):
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[ggml_type(dtype)]
    blocks = np.ascontiguousarray(blocks)
    values = np.empty((len(blocks), blocks.shape[1] // block_bytes * block_size), np.float32)
    decode = getattr(ctypes.CDLL(str(installed("lib/libggml-base.*"))), f"dequantize_row_{dtype}")
    decode.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64]
    decode(blocks.ctypes.data, values.ctypes.data, values.size)
    return values


def last_logits(path, prompt, *options):
    """The prompt's ids, and the logits after it, from the CPU back end."""
    with tempfile.TemporaryDirectory() as folder:
        exact = "-ctk", "f32", "-ctv", "f32"  # so that only one side of a comparison rounds its cache
        run(
            "llama-debug",
            *exact,
            *options,
            "-m",
            path,
            "-p",
            prompt,
            "--save-logits",
            "--logits-output-dir",
            folder,
            "-fa",
            "off",
            "-t",
            1,
        )
        stem = Path(folder, f"llamacpp-{Path(path).stem}")
        return np.fromfile(f"{stem}-tokens.bin", np.int32).tolist(), np.fromfile(f"{stem}.bin", np.float32)


def whole_output(printed, pattern):
    """llama.cpp prints from a thread that it does not wait for, so on a busy machine the end may be missing."""
    matches = (re.search(pattern, printed()) for _ in range(20))
    return next(filter(None, matches))


def embeddings(path, texts, *options):
    arguments = "-m", path, "-p", "\n".join(texts), "--embd-output-format", "array", *options
    return np.array(json.loads(whole_output(lambda: run("llama-embedding", *arguments), r"\[\[.*\]\]")[0]))


def reranker_score(path, query, text):
    """llama.cpp prints a whole embedding, of which only the first number is the score. The rest is stray memory."""
    arguments = "-m", path, "-p", f"{query}\t{text}", "--embd-output-format", "array", "--embd-normalize", -1
    return float(whole_output(lambda: run("llama-embedding", *arguments, "-fa", "off"), r"\[\[([^,\]]+)[,\]]")[1])


def completion(path, prompt, *options):
    """Its output ends with an empty line, which is left out."""
    return whole_output(lambda: run("llama-completion", "-m", path, "-p", prompt, *options), r"(?s)\A(.*)\n\n\Z")[1]


def greedy_text(path, prompt, tokens):
    options = "-n", tokens, "--temp", 0, "-no-cnv", "--no-display-prompt", "-c", 256, "--no-warmup"
    return completion(path, prompt, *options)


def quantized(source, dtype):
    """As `gpuffn quantize` writes it, kept between runs."""
    path = ROOT / ".cache" / f"{source.split('/')[-1]}-{dtype}.gguf"
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        done = run_cli("quantize", source, path, "--type", dtype, timeout=900)
        assert done.returncode == 0, done.stderr
    return path


@functools.cache
def smollm2_folder():
    return Path(snapshot_download(SMOLLM2, allow_patterns=["*.json", "*.safetensors"]))


def smollm2_weights():
    return load_file(smollm2_folder() / "model.safetensors")


def smollm2_gguf(kind="Q4_K_M"):
    """SmolLM2 as llama-quantize writes it, kept between runs."""
    path = ROOT / ".cache" / f"smollm2-{kind}.gguf"
    if not path.exists():
        from tests.support.gguf_writer import write_gguf  # it needs transformers, which test-windows does not have

        installed("bin/llama-quantize")
        path.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            source, result = Path(folder, "source.gguf"), Path(folder, "result.gguf")
            write_gguf(smollm2_folder(), source, pre="smollm", matrices=np.float16)
            run("llama-quantize", source, result, kind)
            result.replace(path)
    return path
