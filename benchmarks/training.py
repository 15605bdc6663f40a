"""Rprop and RMSNorm beside a copy kernel, Threefry beside JAX, and recurrent layers beside PyTorch and over length."""

import gc
import tracemalloc

import jax
import numpy as np
import torch

import gpuffn as gf
from benchmarks.report import Report
from gpuffn.bench import ceilings
from gpuffn.bench.timing import median_seconds, seconds_each
from gpuffn.verify import families, norms
from gpuffn.verify.case import Case, require_close

ROWS, COLUMNS = 4096, 4096


def bandwidth(report, device):
    count = ROWS * COLUMNS
    cases = {"copy": ceilings.copy(device, count), "Rprop": families.rprop(device, count)}
    cases |= {
        "RMSNorm": norms.rmsnorm(device, ROWS, COLUMNS),
        "RMSNorm backward": norms.rmsnorm_backward(device, ROWS, COLUMNS),
    }
    rates = {name: cases[name].nbytes / seconds / 1e9 for name, seconds in seconds_each(cases, 3).items()}
    for name, rate in rates.items():
        report.add(name, rate, "GB/s")
        if name != "copy":
            report.add(f"{name}, of the copy's rate", 100 * rate / rates["copy"], "%", at_least=60)


def threefry(report, device):
    count, key = ROWS * COLUMNS, jax.random.PRNGKey(1701)
    bits = jax.jit(lambda key: jax.random.bits(key, (count,)))
    theirs = Case(lambda: bits(key).block_until_ready(), 0)
    cases = {"gpuffn": families.random_bits(device, count), f"JAX on the {jax.default_backend()}": theirs}
    for name, seconds in seconds_each(cases, 2).items():
        report.add(f"Threefry, {name}", count / seconds / 1e6, "M words/s")


def forward_and_backward(layer, x, grad, recorder):
    output, _ = layer(x, recorder=recorder)
    layer.backward(grad, recorder=recorder)
    return output


def recurrent(report, kind):
    where = "cuda" if torch.cuda.is_available() else "cpu"
    ours, theirs = getattr(gf.nn, kind)(128, 128), getattr(torch.nn, kind)(128, 128).to(where)
    ours.load_state_dict({name: values.cpu() for name, values in theirs.state_dict().items()})
    x, recorder = torch.randn(64, 16, 128, device=where, requires_grad=True), gf.CommandRecorder()
    output = forward_and_backward(ours, x.detach().cpu(), np.ones(x.shape), recorder)

    def pytorch():
        theirs(x)[0].sum().backward()
        return x.grad.cpu()

    ours_case = Case(recorder.capture().replay, 0, wait=recorder.device.synchronize)
    seconds = seconds_each({"gpuffn": ours_case, f"PyTorch on the {where}": Case(pytorch, 0)})
    require_close(output, theirs(x)[0].detach().cpu(), 1e-2 if where == "cuda" else 1e-4)  # cuDNN may use TF32
    for name, each in seconds.items():
        report.add(f"{kind} forward and backward, T 64, B 16, H 128, {name}", 1e3 * each, "ms")


def lengths(report, device):
    """Recording included."""
    gc.freeze()  # or only the long run pays for collections that walk all of PyTorch's and JAX's objects
    layer, memory = gf.nn.LSTM(32, 32, bidirectional=True), {}
    inputs = {steps: (gf.zeros((steps, 4, 32)), gf.zeros((steps, 4, 64))) for steps in (1000, 10_000)}

    def run(steps):
        with gf.CommandRecorder() as recorder:
            forward_and_backward(layer, *inputs[steps], recorder)
        device.synchronize()

    seconds = median_seconds({steps: lambda steps=steps: run(steps) for steps in inputs}, least=3)
    for steps, operands in inputs.items():
        fresh, recorder, before = gf.nn.LSTM(32, 32, bidirectional=True), gf.CommandRecorder(), device.allocated_bytes
        tracemalloc.start()
        forward_and_backward(fresh, *operands, recorder)
        graph = recorder.capture()
        memory[steps] = device.allocated_bytes - before + tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        del graph, fresh
        report.add(f"LSTM of {steps:,} steps, time", seconds[steps], "s")
        report.add(f"LSTM of {steps:,} steps, device and host memory", memory[steps] / 1e6, "MB")
    report.add("ten times the steps, time", seconds[10_000] / seconds[1000], "×", at_most=12)
    report.add("ten times the steps, memory", memory[10_000] / memory[1000], "×", at_most=12)


def main():
    report, device = Report("training"), gf.default_device()
    bandwidth(report, device)
    threefry(report, device)
    for kind in ("RNN", "GRU", "LSTM"):
        recurrent(report, kind)
    lengths(report, device)


if __name__ == "__main__":
    main()
