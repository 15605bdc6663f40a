"""Many sequences at once, and long ones."""

import statistics
import time

import gpuffn as gf
from benchmarks.report import Report
from benchmarks.smollm2 import fresh_prompt
from gpuffn.bench.models import RandomLlama, Shape
from gpuffn.bench.timing import seconds_each
from gpuffn.kernels.kv_cache import Heads
from gpuffn.verify import steps
from tests.support import llama_cpp

USUAL = 4096


def together(report):
    model, rates = gf.load(llama_cpp.smollm2_gguf()), {1: [], 8: []}
    for _ in range(4):
        for count, samples in rates.items():
            completions = model.generate_batch(
                [[100 + each] for each in range(count)], max_tokens=25, ignore_eos=True, progress=False
            )
            samples.append(
                sum(each.stats.decode_steps for each in completions)
                / max(each.stats.decode_seconds for each in completions)
            )
    medians = {count: statistics.median(samples[1:]) for count, samples in rates.items()}
    for count, rate in medians.items():
        report.add(f"SmolLM2 Q4_K_M decode, {count} at once", rate, "tokens/s")
    report.add("eight sequences over one", medians[8] / medians[1], "×", at_least=2)


def scoring(report):
    model, seconds = gf.load(llama_cpp.smollm2_gguf()), {1: [], 4: []}
    for _ in range(4):
        for count, samples in seconds.items():
            context, start = fresh_prompt(200), time.perf_counter()
            model.score(context, [fresh_prompt(3) for _ in range(count)])
            samples.append(time.perf_counter() - start)
    one, four = (statistics.median(samples[1:]) for samples in seconds.values())
    report.add("after 200 tokens: scoring four choices of 3 tokens, over one", four / one, "×", at_most=1.5)


def long_context(report):
    """A model of one small layer, so that a software adapter gets through 40,960 tokens and attention is most of it."""
    checkpoint, device, rows = RandomLlama("one layer", Shape(64, 128, 1, 2, 1, 256, True)), gf.default_device(), []
    for context in (USUAL, 10 * USUAL):
        before, model = device.allocated_bytes, gf.load(checkpoint, context=context)
        model.generate([1] * 600, max_tokens=2)  # compiles
        stats = model.generate([2] * (context - 65), max_tokens=65).stats
        beside_cache = device.allocated_bytes - before - model.engine.runner.cache.nbytes
        rows.append((stats.prefill_seconds, stats.decode_seconds / stats.decode_steps, beside_cache))
        del model
    prefill, decode, memory = (long / usual for usual, long in zip(*rows, strict=True))
    report.add("ten times the context: prefill time, which is quadratic", prefill, "×", at_most=110)
    report.add("ten times the context: time of a decode step, which is linear", decode, "×", at_most=11)
    report.add("ten times the context: memory beside the cache", memory, "×", at_most=1.1)
    heads = Heads(9, 3, 64, 0.125)
    seconds = seconds_each({length: steps.attention(device, heads, length, 1) for length in (USUAL, 10 * USUAL)})
    report.add(
        "ten times the context: SmolLM2's decode attention alone", seconds[10 * USUAL] / seconds[USUAL], "×", at_most=11
    )


def main():
    report = Report("sequences")
    together(report)
    scoring(report)
    long_context(report)


if __name__ == "__main__":
    main()
