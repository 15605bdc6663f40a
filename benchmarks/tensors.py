"""The tensor ops beside a copy kernel, and attention's memory over the length."""

import numpy as np
import scipy.special

import gpuffn as gf
from benchmarks.report import Report
from gpuffn.bench import ceilings
from gpuffn.bench.timing import seconds_each
from gpuffn.verify.case import checked

ROWS, COLUMNS = 4096, 4096


def bandwidth(report, device):
    rng = np.random.default_rng(0)
    x, y, row = (rng.standard_normal(shape, np.float32) for shape in [(ROWS, COLUMNS), (ROWS, COLUMNS), COLUMNS])
    normed = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
    ops = {
        "x + y": (lambda x, y: x + y, [x, y], x + y),
        "x · a row": (lambda x, row: x * row, [x, row], x * row),
        "exp": (gf.exp, [x], np.exp(x)),
        "GELU": (gf.gelu, [x], x * scipy.special.ndtr(x)),
        "softmax": (gf.softmax, [x], scipy.special.softmax(x, 1)),
        "LayerNorm": (gf.layer_norm, [x, row, row], normed * row + row),
    }
    cases = {"copy": ceilings.copy(device, x.size)}
    for name, (op, arrays, expected) in ops.items():
        operands = list(map(gf.tensor, arrays))
        with gf.CommandRecorder() as recorder:
            nbytes = x.nbytes + sum(each.nbytes for each in arrays)
            cases[name] = checked(recorder, [(op(*operands), expected)], nbytes=nbytes)
    rates = {name: cases[name].nbytes / seconds / 1e9 for name, seconds in seconds_each(cases, 3).items()}
    report.add("copy", rates["copy"], "GB/s")
    for name in ops:
        report.add(f"{name}, of the copy's rate", 100 * rates[name] / rates["copy"], "%", at_least=60)


def attention_bytes(device, tokens, backward):
    """What the graph holds, once it has run."""
    operands = [gf.random.normal(gf.random.key(index), (2, tokens, 32)) for index in range(3)]
    before = device.allocated_bytes

    def loss():
        return gf.attention(*operands, causal=True).sum()

    with gf.CommandRecorder() as recorder:
        result = gf.value_and_grad(loss, operands)[0] if backward else loss()
        graph = recorder.capture()
    graph.replay()
    assert np.isfinite(result.item())
    return device.allocated_bytes - before


def main():
    report, device = Report("tensors"), gf.default_device()
    bandwidth(report, device)
    for phase, backward in [("forward", False), ("forward and backward", True)]:
        short, long = (attention_bytes(device, tokens, backward) for tokens in (400, 4000))
        report.add(f"attention, {phase}: memory at 4,000 tokens over 400", long / short, "×", at_most=10.5)


if __name__ == "__main__":
    main()
