"""SmolLM2-135M Q4_K_M: prefill and decode, beside llama.cpp's Vulkan back end on the same adapter and its CPU one."""

import importlib.util
import itertools
import json
import statistics
import time

import gpuffn as gf
from benchmarks.report import Report
from tests.support import llama_cpp

PROMPT, DECODE, ROUNDS = 64, 32, 5
_starts = itertools.count(100)


def fresh_prompt(length):
    """One that shares no prefix with the last, so that nothing comes from a cache."""
    start = next(_starts)
    return list(range(start, start + length))


def ours(model):
    """As llama-bench does it: a prompt in an empty context, and decoding from an empty context."""
    prefill = model.generate(fresh_prompt(PROMPT), max_tokens=1).stats
    decode = model.generate(fresh_prompt(1), max_tokens=DECODE + 1, ignore_eos=True).stats
    assert prefill.cached_tokens == 0
    return PROMPT / prefill.prefill_seconds, decode.decode_steps / decode.decode_seconds


def vulkan(path, adapter, prompts=(PROMPT,), decode=DECODE, rounds=1):
    """Tokens a second of each prompt, and then of decoding."""
    # llama.cpp hides a software device unless it is asked for by number.
    visible = {"GGML_VK_VISIBLE_DEVICES": "0"} if adapter.is_software else {}
    arguments = "-m", path, "-ngl", 99, "-p", ",".join(map(str, prompts)), "-n", decode, "-r", rounds, "-o", "json"
    results = json.loads(llama_cpp.run("llama-bench", *arguments, **visible))
    assert "Vulkan" in results[0]["backends"], results[0]["backends"]
    assert results[0]["gpu_info"] == adapter.name.removesuffix(" via Vulkan"), f"it ran on {results[0]['gpu_info']}"
    return [statistics.median(each["samples_ts"]) for each in results]


def native(model):
    def rate(batches):
        model.reset()
        start = time.perf_counter()
        for batch in batches:
            model.eval(batch)
        return sum(map(len, batches)) / (time.perf_counter() - start)

    return rate([fresh_prompt(PROMPT)]), rate([[token] for token in fresh_prompt(DECODE)])


def main():
    report, path = Report("smollm2"), llama_cpp.smollm2_gguf()
    model = gf.load(path)
    assert "Paris" in model.chat([{"role": "user", "content": "What is the capital of France?"}]).text
    ours(model)
    engines = {"gpuffn": lambda: ours(model), "llama.cpp Vulkan": lambda: vulkan(path, report.info)}
    if importlib.util.find_spec("llama_cpp"):
        import psutil
        from llama_cpp import Llama

        cores = psutil.cpu_count(logical=False)
        peer = Llama(str(path), n_gpu_layers=0, n_threads=cores, n_threads_batch=cores, verbose=False)
        engines["llama.cpp native CPU"] = lambda: native(peer)
    else:
        report.skip("llama.cpp native CPU", "llama-cpp-python is not installed")

    rounds = [{name: run() for name, run in engines.items()} for _ in range(ROUNDS)]
    targets = {"prefill": 3, "decode": 8} if "Mesa 22" in report.info.driver else {"prefill": 6, "decode": 5.5}
    for index, phase in enumerate(targets):
        rates = {name: statistics.median(each[name][index] for each in rounds) for name in engines}
        for name, rate in rates.items():
            report.add(f"{phase}, {name}", rate, "tokens/s")
        target = targets[phase] if report.info.is_software else None
        report.add(f"{phase}, gpuffn over llama.cpp Vulkan", rates["gpuffn"] / rates["llama.cpp Vulkan"], "×", target)


if __name__ == "__main__":
    main()
