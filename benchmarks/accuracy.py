"""How far the default precision moves SmolLM2's predictions under each GPU schedule, beside llama.cpp on the same file.

Each figure is a mean KL divergence from the model in f32. The schedule for matrix units needs an adapter that has them.
"""

import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import transformers

import gpuffn as gf
from benchmarks.report import Report
from tests.llm.test_smollm2 import ESSAY, mean_kl
from tests.support import llama_cpp

CHUNK = 128
READ = slice(CHUNK // 2, CHUNK - 1)  # the positions of each chunk that llama-perplexity compares
SCHEDULES = {
    "8-bit dot products": {"packed_dot": True, "prefers_matrices": False},
    "matrix units": {"packed_dot": True, "prefers_matrices": True},
    "floats": {"packed_dot": False, "prefers_matrices": False},
}


def llama_cpp_divergences(kinds):
    """From its CPU back end."""
    with tempfile.TemporaryDirectory() as folder:
        (text := Path(folder, "text")).write_text(ESSAY)
        options = "-f", text, "-c", CHUNK, "-b", CHUNK, "-ngl", 0, "--kl-divergence-base", Path(folder, "base")
        llama_cpp.run("llama-perplexity", "-m", llama_cpp.smollm2_gguf("F32"), *options, "-ctk", "f32", "-ctv", "f32")
        for kind in kinds:
            command = "llama-perplexity", "-m", llama_cpp.smollm2_gguf(kind), *options, "--kl-divergence"
            yield kind, float(llama_cpp.whole_output(partial(llama_cpp.run, *command), r"Mean +KLD: +(\S+)")[1])


def our_logits(kind, chunks):
    """Every token is rounded here. In use, those whose logits are read keep 16 bits, so this is the worst case."""
    with mock.patch("gpuffn.engine.runner.rounds_prompts_to_bytes", return_value=False):
        model = gf.load(llama_cpp.smollm2_gguf(kind), context=CHUNK, progress=False)
        return np.concatenate([model.logits(chunk)[READ] for chunk in chunks])


def main():
    report, device = Report("accuracy"), gf.default_device()
    ids = gf.load_tokenizer(llama_cpp.smollm2_gguf()).encode(ESSAY)
    chunks = np.reshape(ids[: len(ids) // CHUNK * CHUNK], (-1, CHUNK))
    oracle = transformers.AutoModelForCausalLM.from_pretrained(llama_cpp.smollm2_folder(), dtype=torch.float32)
    with torch.no_grad():
        expected = oracle(torch.tensor(chunks)).logits[:, READ].flatten(0, 1).numpy()
    own = device.own_capabilities
    for kind, theirs in list(llama_cpp_divergences(["Q4_K_M", "Q8_0", "BF16"])):
        report.add(f"{kind}, llama.cpp", theirs)
        for name, changes in SCHEDULES.items():
            if changes["prefers_matrices"] and not own.matrix_units:
                report.skip(f"{kind}, {name}", "the adapter has none")
                continue
            device.own_capabilities = own._replace(family="amd" if own.family == "software" else own.family, **changes)
            report.add(f"{kind}, {name}", mean_kl(expected, our_logits(kind, chunks)), at_most=max(1.1 * theirs, 1e-4))


if __name__ == "__main__":
    main()
