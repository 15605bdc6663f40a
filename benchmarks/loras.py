"""SmolLM2-135M Q4_K_M with LoRAs of rank 16 on every projection: eight sequences over four of them, beside one."""

import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

import gpuffn as gf
from benchmarks.report import Report
from benchmarks.smollm2 import fresh_prompt
from gpuffn.io.hf.peft import write_peft
from gpuffn.io.lora import LoRA, Pair
from gpuffn.llm.loading import make_plan
from gpuffn.models.lora import projection_shapes
from tests.support import llama_cpp

NAMES = ("a", "b", "c", "d")
RANK = 16
SEQUENCES = 8
PROMPT = 16
DECODE = 16
ROUNDS = 7


def write_loras(base, folder):
    plan = make_plan(base)
    shapes = projection_shapes(plan.decoder)
    del shapes["lm_head"]
    rng = np.random.default_rng(0)
    for name in NAMES:
        pairs = {
            projection: Pair(rng.normal(0, 0.02, (RANK, columns)), rng.normal(0, 0.02, (rows, RANK)), 1.0)
            for projection, (rows, columns) in shapes.items()
        }
        write_peft(folder / name, LoRA(name, pairs), plan.checkpoint)
    return {name: folder / name for name in NAMES}


def speeds(model, names):
    """Tokens a second of all the sequences together, in prefill and in decode."""
    each = [{"lora": names[index % len(names)]} for index in range(SEQUENCES)]
    options = {"each": each, "max_batch": SEQUENCES, "temperature": 0, "ignore_eos": True, "progress": False}
    start = time.perf_counter()
    model.generate_batch([fresh_prompt(PROMPT) for _ in each], max_tokens=1, **options)
    prefill = SEQUENCES * PROMPT / (time.perf_counter() - start)
    done = model.generate_batch([fresh_prompt(1) for _ in each], max_tokens=DECODE + 1, **options)
    return prefill, sum(one.stats.decode_steps / one.stats.decode_seconds for one in done)


def main():
    report = Report("loras")
    base = llama_cpp.smollm2_gguf()
    with tempfile.TemporaryDirectory() as folder:
        paths = write_loras(base, Path(folder))
        single = gf.load(base, lora=paths[NAMES[0]])
        named = gf.load(base, lora=paths)
    cases = [(single, [None]), (named, NAMES)]
    # The two take turns, so that a busy moment slows both. The first round compiles.
    rounds = [[speeds(*case) for case in cases] for _ in range(ROUNDS + 1)][1:]
    for phase, (name, at_least) in enumerate([("prefill", None), ("decode", 0.8)]):
        speed = statistics.median(one[phase] for one, _ in rounds)
        ratio = statistics.median(four[phase] / one[phase] for one, four in rounds)
        report.add(f"{SEQUENCES} sequences, {name}: one LoRA", speed, "tokens/s")
        report.add(f"{SEQUENCES} sequences, {name}: four LoRAs", ratio, "×", at_least=at_least)


if __name__ == "__main__":
    main()
