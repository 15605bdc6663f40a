"""all-MiniLM-L6-v2: texts a second beside sentence-transformers and llama.cpp's Vulkan back end, and how cost grows."""

import time

import numpy as np
import psutil
import sentence_transformers

import gpuffn as gf
from benchmarks.report import Report
from tests.support import MINILM, assert_close, llama_cpp

WORDS = ["the", "sea", "turns", "grey", "in", "winter", "and", "few", "boats", "go", "out"]


def texts(count, longest):
    rng = np.random.default_rng(count)
    return [" ".join(rng.choice(WORDS, rng.integers(1, longest + 1))) for _ in range(count)]


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def main():
    report, sample = Report("embeddings"), texts(128, 28)
    model, peer = gf.load(MINILM), sentence_transformers.SentenceTransformer(MINILM, device="cpu")
    assert_close(model.embed(sample, progress=False), peer.encode(sample), 1e-3)
    report.add("texts of 3 to 30 tokens, gpuffn", 128 / seconds(lambda: model.embed(sample, progress=False)), "texts/s")
    report.add("sentence-transformers on the CPU", 128 / seconds(lambda: peer.encode(sample)), "texts/s")

    path, visible = (
        llama_cpp.quantized(MINILM, "f32"),
        {"GGML_VK_VISIBLE_DEVICES": "0"} if report.info.is_software else {},
    )

    def theirs(count):  # the values are not compared: on lavapipe they are NaN
        return seconds(
            lambda: llama_cpp.run("llama-embedding", "-m", path, "-p", "\n".join(sample[:count]), "-ngl", 99, **visible)
        )

    # The difference between two runs leaves out its start-up. The first run compiles.
    _, few, many = map(theirs, (16, 16, 48))
    report.add("llama-embedding on Vulkan", 32 / (many - few), "texts/s")

    costs = []
    for count in (1000, 1000, 10_000):
        given, before = texts(count, 2), psutil.Process().memory_info().rss
        taken = seconds(lambda given=given: model.embed(given, progress=False))
        costs.append((taken, model.device.allocated_bytes, psutil.Process().memory_info().rss - before))
    report.add("10,000 short texts over 1,000: time", costs[2][0] / costs[1][0], "×", at_most=11)
    report.add("the same: device memory", costs[2][1] / costs[1][1], "×", at_most=1.01)
    report.add("host memory kept after the 10,000", costs[2][2] / 1e6, "MB")


if __name__ == "__main__":
    main()
