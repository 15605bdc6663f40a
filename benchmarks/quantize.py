"""SmolLM2's layer matrices through gpuffn's quantizers and ggml's: error and time."""

import time

import numpy as np

import gpuffn as gf
from benchmarks.report import Report
from tests.support import llama_cpp, oracles


def main():
    report = Report("quantize")
    matrices = [each.astype(np.float32) for name, each in llama_cpp.smollm2_weights().items() if "proj" in name]
    for dtype in ("q4_k", "q8_0"):
        seconds, errors = {}, {}
        for name, quantize in {"gpuffn": gf.quantize, "ggml, one thread": llama_cpp.ggml_quantize}.items():
            start = time.perf_counter()
            blocks = [quantize(each, dtype) for each in matrices]
            seconds[name] = time.perf_counter() - start
            pairs = zip(blocks, matrices, strict=True)
            errors[name] = np.array([np.linalg.norm(oracles.gguf_values(b, dtype, m.shape[1]) - m) for b, m in pairs])
            report.add(f"{dtype}, {name}", seconds[name], "s")
        report.add(f"{dtype}, time over ggml's", np.divide(*seconds.values()), "×", at_most=3)
        report.add(
            f"{dtype}, error over ggml's, in the worst matrix", np.divide(*errors.values()).max(), "×", at_most=1.03
        )


if __name__ == "__main__":
    main()
