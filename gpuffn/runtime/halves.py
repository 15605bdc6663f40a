"""Copies between f16 tensors that start or end within a word."""

from gpuffn.runtime.bindings import Read, Write
from gpuffn.runtime.kernel import builtin
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import Tensor

COPY_HALVES = builtin(
    "runtime/copy_halves.wgsl", {"source": Read("f16"), "destination": Write("f16")}, {"count": "u32"}
)


def record_copy_halves(recorder: CommandRecorder, source: Tensor, destination: Tensor) -> None:
    step = recorder.device.span_bytes // 2
    for first in range(0, source.size, step):
        count = min(step, source.size - first)
        parts = source.span(first, count), destination.span(first, count)
        COPY_HALVES.record(recorder, -(-count // 64), source=parts[0], destination=parts[1], count=count)
