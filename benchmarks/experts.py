"""Granite 3.1's mixture of experts as q4_k: beside llama.cpp's Vulkan back end, and with four times the experts."""

import functools
import statistics
from dataclasses import replace

import gpuffn as gf
from benchmarks.report import Report
from benchmarks.smollm2 import fresh_prompt, vulkan
from gpuffn.io.files import Folder
from gpuffn.io.gguf.checkpoint import GGUFCheckpoint
from gpuffn.io.tensors import concatenated
from gpuffn.models.registry import FAMILIES
from tests.support import GRANITE, llama_cpp

PROMPT, DECODE, ROUNDS = 64, 16, 7


class FourTimes(GGUFCheckpoint):
    """Each expert four times over, each copy in its own memory. The copies' routers differ, so that all are used."""

    @functools.cached_property
    def tensors(self):
        tensors = dict(super().tensors)
        for name, stored in tensors.items():
            if ".experts." in name:
                is_router = "router" in name
                copies = [
                    stored.mapped(lambda rows, by=by: rows[:, :: by[0]] * by[1])
                    for by in ((1, 1), (1, -1), (-1, 1), (-1, -1))
                ]
                whole = concatenated(copies if is_router else [stored] * 4)
                tensors[name] = replace(whole, shape=(4 * stored.shape[0], *stored.shape[1:]))
        return tensors


def decode(model):
    stats = model.generate(fresh_prompt(1), max_tokens=DECODE + 1, ignore_eos=True).stats
    return stats.decode_steps / stats.decode_seconds


def prefill(model):
    return PROMPT / model.generate(fresh_prompt(PROMPT), max_tokens=1).stats.prefill_seconds


def main():
    report, path = Report("experts"), llama_cpp.quantized(GRANITE, "q4_k")
    model, larger = gf.load(path), gf.load(FourTimes(FAMILIES, Folder(path.parent), path.name))
    assert "Paris" in model.chat([{"role": "user", "content": "What is the capital of France?"}], max_tokens=12).text
    decode(larger), prefill(model)
    rounds = [(decode(model), decode(larger)) for _ in range(ROUNDS)]  # in turns, since the machine's speed drifts
    usual, growth = statistics.median(a for a, _ in rounds), statistics.median(a / b for a, b in rounds)
    prompt = statistics.median(prefill(model) for _ in range(3))
    (theirs,) = vulkan(path, report.info, prompts=(0,), decode=DECODE // 2, rounds=3)
    report.add("prefill, gpuffn", prompt, "tokens/s")
    report.add("decode, gpuffn", usual, "tokens/s")
    report.add("decode, llama.cpp Vulkan", theirs, "tokens/s")
    report.add("decode, gpuffn over llama.cpp Vulkan", usual / theirs, "×", 4 if report.info.is_software else None)
    report.add("a decode step with 128 experts, over one with 32", growth, "×", at_most=1.1)


if __name__ == "__main__":
    main()
