"""How far the default precision moves SmolLM2's predictions under each GPU schedule, beside llama.cpp on the same file.

Each figure is a mean KL divergence from the model in f32. The schedule for matrix units needs an adapter that has them.
"""

import tempfile
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from unittest import mock

import numpy as np
import torch
import transformers

import gpuffn as gf
from benchmarks.report import Report
from gpuffn.engine.request import AllLogits
from gpuffn.llm.batch import run_all
from tests.llm.test_smollm2 import mean_kl
from tests.support import llama_cpp

CHUNK = 128
CHUNKS = 4
TEXT = topics["objects"]  # a page of Python's manual, which every install has
READ = slice(CHUNK // 2, CHUNK - 1)  # the positions of each chunk that llama-perplexity compares
KINDS = "Q4_K_M", "Q8_0", "BF16"
SCHEDULES = {
    "floats": {"packed_dot": False, "prefers_matrices": False},
    "matrix units": {"packed_dot": True, "prefers_matrices": True},
    "8-bit dot products": {"packed_dot": True, "prefers_matrices": False},
}
# llama.cpp hands steps of 32 tokens or more to BLAS, in f32. Shorter ones go to its own kernels, which round.
BLAS_STEP = CHUNK
ROUNDING_STEP = 16


def llama_cpp_divergences():
    """From its CPU back end, by the file's kind and the tokens in a step."""
    divergences = {}
    with tempfile.TemporaryDirectory() as folder:
        (text := Path(folder, "text")).write_text(TEXT)
        sizes = "-c", CHUNK, "-b", CHUNK, "--chunks", CHUNKS
        command = "llama-perplexity", "-f", text, *sizes, "-ngl", 0, "--kl-divergence-base", Path(folder, "base")
        llama_cpp.run(*command, "-m", llama_cpp.smollm2_gguf("F32"), "-ctk", "f32", "-ctv", "f32")
        for kind in KINDS:
            compare = partial(llama_cpp.run, *command, "-m", llama_cpp.smollm2_gguf(kind), "--kl-divergence")
            for step in (BLAS_STEP, ROUNDING_STEP):
                match = llama_cpp.whole_output(partial(compare, "-ub", step), r"Mean +KLD: +(\S+)")
                divergences[kind, step] = float(match[1])
    return divergences


def our_logits(kind, chunks):
    """The first half of each chunk is read as a prompt, and the second as its answer."""
    model = gf.load(llama_cpp.smollm2_gguf(kind), context=CHUNK, progress=False)
    requests = [AllLogits(chunk.tolist(), model.vocabulary_size) for chunk in chunks]
    for request in requests:
        request.answer_start = READ.start
        run_all(model.engine, [request], progress=False)
    return np.concatenate([request.logits[READ] for request in requests])


def main():
    report = Report("accuracy")
    device = gf.default_device()
    ids = gf.load_tokenizer(llama_cpp.smollm2_gguf()).encode(TEXT)
    chunks = np.reshape(ids[: CHUNKS * CHUNK], (CHUNKS, CHUNK))
    oracle = transformers.AutoModelForCausalLM.from_pretrained(llama_cpp.smollm2_folder(), dtype=torch.float32)
    with torch.no_grad():
        expected = oracle(torch.tensor(chunks)).logits[:, READ].flatten(0, 1).numpy()

    def add(name, kind, theirs):
        report.add(f"{kind}, {name}", mean_kl(expected, our_logits(kind, chunks)), at_most=max(1.1 * theirs, 1e-4))

    own = device.own_capabilities
    family = "amd" if own.family == "software" else own.family
    theirs = llama_cpp_divergences()
    for kind in KINDS:
        report.add(f"{kind}, llama.cpp with BLAS", theirs[kind, BLAS_STEP])
        report.add(f"{kind}, llama.cpp's own kernels", theirs[kind, ROUNDING_STEP])
        for name, changes in SCHEDULES.items():
            if changes["prefers_matrices"] and not own.matrix_units:
                report.skip(f"{kind}, {name}", "the adapter has none")
                continue
            device.own_capabilities = own._replace(family=family, **changes)
            add(name, kind, theirs[kind, BLAS_STEP])
        # Fine-tuning rounds the answer too, as llama.cpp's own kernels do.
        with mock.patch("gpuffn.engine.runner.rounds_prompts_to_bytes", return_value=False):
            add("8-bit dot products for every token", kind, theirs[kind, ROUNDING_STEP])


if __name__ == "__main__":
    main()
