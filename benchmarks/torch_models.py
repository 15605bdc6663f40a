"""Image models through `torch.compile`, beside ONNX Runtime's WebGPU provider. Under scripts/mock-gpu, the host's time."""

import io
import os
import statistics
import time

import torch
import transformers

from benchmarks.ffn_peers import UnavailableError, require, webgpu_session
from benchmarks.report import Report
from gpuffn.bench.timing import median_seconds
from gpuffn.verify.case import require_close

MODELS = {"ResNet-18": "microsoft/resnet-18", "ViT-B/16": "google/vit-base-patch16-224"}


def onnx_runtime(model, pixels):
    require("onnxruntime")
    torch.onnx.export(model, (pixels,), file := io.BytesIO(), input_names=["pixels"], dynamo=False)
    session = webgpu_session(file.getvalue(), allows_cpu_nodes=True)
    return lambda: session.run(None, {"pixels": pixels.numpy()})[0]


def report_host_time(report, name, work):
    def seconds():
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    work()
    report.add(f"{name}, a replay's host time", 1e3 * statistics.median(seconds() for _ in range(300)), "ms", at_most=2)


def report_speed(report, name, model, pixels, ours):
    engines = {"gpuffn": ours}
    try:
        engines["ONNX Runtime WebGPU"] = onnx_runtime(model, pixels)
    except UnavailableError as error:
        report.skip(f"{name}, ONNX Runtime WebGPU", error)
    for work in engines.values():
        require_close(work(), model(pixels).logits, 1e-3)
    seconds = median_seconds(engines, least=3)
    for engine, value in seconds.items():
        report.add(f"{name}, {engine}", value, "s")
    if len(seconds) > 1:
        ratio = seconds["ONNX Runtime WebGPU"] / seconds["gpuffn"]
        report.add(f"{name}, gpuffn's speed over ONNX Runtime's", ratio, "×", at_least=2)


@torch.no_grad()
def main():
    report, pixels = Report("torch_models"), torch.randn(1, 3, 224, 224)
    for name, source in MODELS.items():
        model = transformers.AutoModelForImageClassification.from_pretrained(source)
        fast = torch.compile(model, backend="gpuffn")

        def ours(fast=fast):
            return fast(pixels).logits

        if "MOCK_GPU" in os.environ:
            report_host_time(report, name, ours)
        else:
            report_speed(report, name, model, pixels, ours)


if __name__ == "__main__":
    main()
