"""The shape of Llama 3.1 8B on a GPU, with random weights: beside llama.cpp's Vulkan back end on the same weights, and
beside transformers in eager bf16 where there is CUDA."""

import statistics
import tempfile
import time
from pathlib import Path

import pytest

import gpuffn as gf
from benchmarks import ffn_peers
from benchmarks.random_gguf import write_gguf
from benchmarks.report import Report
from benchmarks.smollm2 import vulkan
from gpuffn.bench.models import SHAPES, RandomLlama, check_model, time_model
from tests.support import llama_cpp

NAME, PROMPTS, DECODE = "Llama 3.1 8B", (64, 512), 128
PHASES = [*(f"prefill of {length}" for length in PROMPTS), "decode"]
TARGETS = {
    ("llama.cpp Vulkan", "decode"): 1.2,
    ("llama.cpp Vulkan", "prefill of 512"): 1,
    ("PyTorch eager bf16", "decode"): 2,
}


def ours(checkpoint, precision):
    """As llama-bench does it: each prompt in an empty context, and decoding from an empty context."""
    model = gf.load(checkpoint, context=1024, progress=False, precision=precision)
    check_model(model, checkpoint)
    return [*(time_model(model, length, 1)[0] for length in PROMPTS), time_model(model, 1, DECODE)[1]]


def llama_cpp_rates(checkpoint, adapter):
    try:
        llama_cpp.installed("bin/llama-bench")
    except pytest.skip.Exception as reason:
        raise ffn_peers.UnavailableError(reason.msg) from None
    with tempfile.TemporaryDirectory() as folder:
        write_gguf(checkpoint, path := Path(folder, "random.gguf"))
        return vulkan(path, adapter, PROMPTS, DECODE, rounds=3)


def pytorch_rates(torch, checkpoint, where="cuda"):
    import transformers

    shape = checkpoint.shape
    config = transformers.LlamaConfig(
        **checkpoint.settings.values, intermediate_size=shape.intermediate, vocab_size=shape.vocabulary
    )

    def rate(length, steps):
        cache, token = transformers.DynamicCache(config=config), torch.arange(length)[None]
        start = time.perf_counter()
        for _ in range(steps):
            token = model(token, past_key_values=cache, logits_to_keep=1).logits.argmax(-1)
        token.item()
        assert cache.get_seq_length() == length * steps
        return length * steps / (time.perf_counter() - start)

    with torch.device(where), torch.no_grad():
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        runs = [*((length, 1) for length in PROMPTS), (1, DECODE)]
        return [statistics.median([rate(*run) for _ in range(4)][1:]) for run in runs]


def main():
    report = Report("llama_8b")
    if report.info.is_software:
        return report.skip("the 8B shape beside its peers", "this is a software adapter")
    checkpoint = RandomLlama(NAME, SHAPES[NAME])
    engines = {
        "gpuffn": lambda: ours(checkpoint, "fast"),
        "gpuffn, exact": lambda: ours(checkpoint, "exact"),
        "llama.cpp Vulkan": lambda: llama_cpp_rates(checkpoint, report.info),
        "PyTorch eager bf16": lambda: pytorch_rates(ffn_peers.require_cuda(report.info), checkpoint),
    }
    measured = {}
    for name, measure in engines.items():
        try:
            rates = measure()
        except ffn_peers.UnavailableError as reason:
            report.skip(name, reason)
            continue
        for phase, rate in zip(PHASES, rates, strict=True):
            report.add(f"{phase}, {name}", rate, "tokens/s")
        measured[name] = rates
        for phase, own, rate in zip(PHASES, measured["gpuffn"], rates, strict=True):
            if not name.startswith("gpuffn"):
                report.add(f"{phase}, gpuffn over {name}", own / rate, "×", at_least=TARGETS.get((name, phase)))


if __name__ == "__main__":
    main()
