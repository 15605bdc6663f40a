"""The host's time for SmolLM2-135M Q4_K_M, beside llama.cpp Vulkan's, on a driver whose GPU takes none.

scripts/mock-gpu navi21 python -m benchmarks.host
"""

import json
import os
import statistics
import sys

import gpuffn as gf
from benchmarks.report import Report
from benchmarks.smollm2 import fresh_prompt
from tests.support import llama_cpp

PROMPT, DECODE, REPEATS, ROUNDS = 64, 128, 3, 15


def ours(model):
    """Seconds for a prompt and for a decode step, each from an empty context, as llama-bench does it.

    Ours are timed through `generate`, so they also have the sampling and the text, which llama-bench leaves out.
    """
    prompts = [model.generate(fresh_prompt(PROMPT), max_tokens=1).stats for _ in range(REPEATS)]
    decodes = [model.generate(fresh_prompt(1), max_tokens=DECODE + 1, ignore_eos=True).stats for _ in range(REPEATS)]
    assert not any(each.cached_tokens for each in prompts)
    assert all(each.decode_steps == DECODE for each in decodes)
    return [each.prefill_seconds for each in prompts], [each.decode_seconds / DECODE for each in decodes]


def theirs(path, adapter):
    arguments = "-m", path, "-ngl", 99, "-p", PROMPT, "-n", DECODE, "-r", REPEATS, "-o", "json"
    prompt, decode = json.loads(llama_cpp.run("llama-bench", *arguments))
    assert decode["gpu_info"] == adapter.name.removesuffix(" via Vulkan"), f"llama.cpp ran on {decode['gpu_info']!r}"
    return [each / 1e9 for each in prompt["samples_ns"]], [each / 1e9 / DECODE for each in decode["samples_ns"]]


def main():
    if "MOCK_GPU" not in os.environ:
        sys.exit("Run this under scripts/mock-gpu, as make bench-host does: elsewhere the GPU's time is counted too.")
    report, path = Report("host"), llama_cpp.smollm2_gguf()
    model = gf.load(path, progress=False)
    ours(model)
    engines = {"gpuffn": lambda: ours(model), "llama.cpp Vulkan": lambda: theirs(path, report.info)}
    rounds = [{name: run() for name, run in engines.items()} for _ in range(ROUNDS)]
    for index, (phase, target) in enumerate([(f"a prompt of {PROMPT} tokens", 4), ("a decode step", 1.25)]):
        seconds = {
            name: statistics.median(sample for each in rounds for sample in each[name][index]) for name in engines
        }
        for name, value in seconds.items():
            report.add(f"{phase}, {name}", 1e3 * value, "ms")
        ratio = seconds["gpuffn"] / seconds["llama.cpp Vulkan"]
        report.add(f"{phase}, gpuffn over llama.cpp Vulkan", ratio, "×", at_most=target)


if __name__ == "__main__":
    main()
