"""The shape of Llama 3.1 8B on a GPU, with random weights: beside llama.cpp's Vulkan back end on the same weights, and
beside transformers in eager bf16 where there is CUDA."""

import statistics
import tempfile
import time
from pathlib import Path

import gguf
import numpy as np
import pytest

import gpuffn as gf
from benchmarks import ffn_peers
from benchmarks.report import Report
from benchmarks.smollm2 import vulkan
from gpuffn.bench.models import SHAPES, RandomLlama, check_model, time_model
from tests.support import llama_cpp
from tests.support.oracles import ggml_type

NAME, PROMPTS, DECODE = "Llama 3.1 8B", (64, 512), 128
PHASES = [*(f"prefill of {length}" for length in PROMPTS), "decode"]


def ours(checkpoint, precision):
    """As llama-bench does it: each prompt in an empty context, and decoding from an empty context."""
    model = gf.load(checkpoint, context=1024, progress=False, precision=precision)
    if precision == "exact":  # rounded activations are checked kernel by kernel, as the model loads
        check_model(model, checkpoint)
    return [*(time_model(model, length, 1)[0] for length in PROMPTS), time_model(model, 1, DECODE)[1]]


def write_gguf(checkpoint, path):
    shape, writer = checkpoint.shape, gguf.GGUFWriter(path, "llama")
    writer.add_block_count(shape.layers)
    writer.add_context_length(1024)
    writer.add_embedding_length(shape.hidden)
    writer.add_feed_forward_length(shape.intermediate)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_vocab_size(shape.vocabulary)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, shape.layers)
    for name, stored in checkpoint.tensors.items():
        data = stored.read(0, stored.shape[0])
        name = names.get_name(name if name.startswith("lm_head") else f"model.{name}", try_suffixes=[".weight"])
        writer.add_tensor(
            name, data.view(np.float32) if stored.dtype == "f32" else data, raw_dtype=ggml_type(stored.dtype)
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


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
        "gpuffn": lambda: ours(checkpoint, "exact"),
        "gpuffn, fast": lambda: ours(checkpoint, "fast"),
        "llama.cpp Vulkan": lambda: llama_cpp_rates(checkpoint, report.info),
        "PyTorch eager bf16": lambda: pytorch_rates(ffn_peers.require_cuda(report.info), checkpoint),
    }
    decode = {}
    for name, measure in engines.items():
        try:
            rates = measure()
        except ffn_peers.UnavailableError as reason:
            report.skip(name, reason)
            continue
        for phase, rate in zip(PHASES, rates, strict=True):
            report.add(f"{phase}, {name}", rate, "tokens/s")
        decode[name] = rates[-1]
        if not name.startswith("gpuffn"):
            target = 2 if name.startswith("PyTorch") else None
            report.add(f"decode, gpuffn over {name}", decode["gpuffn"] / rates[-1], "×", at_least=target)


if __name__ == "__main__":
    main()
