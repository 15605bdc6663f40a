"""The host's time for a step and for starting up, beside llama.cpp Vulkan's, on a driver whose GPU takes none.

scripts/mock-gpu navi21 python -m benchmarks.host
"""

import compileall
import json
import os
import statistics
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest import mock

import gpuffn as gf
from benchmarks.random_gguf import write_gguf
from benchmarks.report import Report
from benchmarks.smollm2 import fresh_prompt
from gpuffn.bench.models import SHAPES, RandomLlama
from gpuffn.bench.timing import median_seconds
from gpuffn.runtime.passes import ComputePass
from gpuffn.training.adapters import starting_pairs
from gpuffn.training.settings import Settings
from gpuffn.training.trainer import Trainer
from gpuffn.training.turns import Tokens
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


def first_token(path):
    """This GPU writes no text, so the clock stops at the figures that follow the answer."""
    command = [sys.executable, "-m", "gpuffn", "run", path, "What is the capital of France?", "--max-tokens", "1"]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, **pipes) as process:
        assert any(line.startswith(b"Prefill") for line in process.stderr)
        process.kill()


def report_start_up(report):
    """llama-bench is timed to its exit, since it prints only then. Neither has the driver's cache of shaders."""
    compileall.compile_dir(Path(gf.__file__).parent, quiet=1)  # as an install does
    checkpoint = RandomLlama("start-up", replace(SHAPES["Llama 3.1 8B"], layers=7, vocabulary=49152), mixed=True)
    with tempfile.TemporaryDirectory() as folder:
        write_gguf(checkpoint, path := Path(folder, "random.gguf"), tokenizer_from=llama_cpp.smollm2_gguf())
        arguments = "-m", path, "-ngl", 99, "-p", 37, "-n", 0, "-r", 1, "--no-warmup"
        engines = {"gpuffn": lambda: first_token(path), "llama-bench": lambda: llama_cpp.run("llama-bench", *arguments)}
        seconds = median_seconds(engines, least=9)
        title = f"first token of a {path.stat().st_size / 1e9:.2f} GB file"
    for name, value in seconds.items():
        report.add(f"{title}, {name}", value, "s")
    report.add(f"{title}, gpuffn over llama-bench", seconds["gpuffn"] / seconds["llama-bench"], "×", at_most=2)


def report_lora_step(report):
    """Of Llama 8B's shape with two layers, on four texts of 256 tokens."""
    model = gf.load(RandomLlama("LoRA", replace(SHAPES["Llama 3.1 8B"], layers=2)), progress=False)
    settings = Settings(steps=1)
    trainer = Trainer(model.decoder, starting_pairs(model.decoder, None, settings), settings, 1024)
    with mock.patch.object(ComputePass, "encode", autospec=True, side_effect=ComputePass.encode) as encode:
        trainer.loss([[Tokens.of(list(range(256)), 1)] * 4], 0)
        trainer.update(0)
    dispatches = sum(len(call.args[0].launches) for call in encode.call_args_list)
    report.add("a LoRA step of the 8B shape with 2 layers", dispatches, "dispatches", at_most=599)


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
    report_start_up(report)
    report_lora_step(report)


if __name__ == "__main__":
    main()
