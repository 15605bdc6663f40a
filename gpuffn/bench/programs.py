"""Pieces of array programs and of training: how many dispatches each takes, and how long."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from gpuffn import nn, optim, random
from gpuffn.bench.timing import seconds_each
from gpuffn.ops.elementwise import tanh
from gpuffn.ops.gradients import value_and_grad
from gpuffn.ops.searching import argmax
from gpuffn.ops.sorting import topk
from gpuffn.runtime.device import Device
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import Tensor
from gpuffn.verify.case import Case

Work = Callable[[], object]


class Program(NamedTuple):
    name: str
    prepare: Callable[[Device], Work]
    most_dispatches: int | None = None
    """The target, on a GPU."""


def _normal(device: Device, *shape: int) -> Tensor:
    return random.normal(random.key(len(shape)), shape, device=device)


def _gelu_by_hand(x: Tensor) -> Tensor:
    return 0.5 * x * (1 + tanh(0.79788456 * (x + 0.044715 * x**3)))


def _gelu(device: Device) -> Work:
    x = _normal(device, 2048, 2048)
    return lambda: _gelu_by_hand(x)


def _gelu_with_gradient(device: Device) -> Work:
    x = _normal(device, 2048, 2048)
    return lambda: value_and_grad(lambda: _gelu_by_hand(x).sum(), [x])


def _batched_product(device: Device) -> Work:
    left = _normal(device, 96, 256, 64)
    right = _normal(device, 96, 64, 256)
    return lambda: left @ right


def _argmax(device: Device) -> Work:
    logits = _normal(device, 32, 128_256)
    return lambda: argmax(logits, 1)


def _top_k(device: Device) -> Work:
    logits = _normal(device, 32, 128_256)
    return lambda: topk(logits, 50)


def _lstm(device: Device) -> Work:
    layer = nn.LSTM(128, 128, device=device)
    x = _normal(device, 1000, 1 if device.info.is_software else 16, 128)
    return lambda: value_and_grad(lambda: layer(x)[0].sum(), layer.parameters())


def _clipped_step(device: Device) -> Work:
    parameters = [_normal(device, 768 * (1 + index % 4)) for index in range(200)]
    grads = [_normal(device, *each.shape) for each in parameters]
    optimizer = optim.AdamW(parameters)

    def step() -> None:
        optim.clip_grad_norm(grads, 1.0)
        optimizer.step(grads)

    return step


PROGRAMS = [
    Program("a GELU by hand, 2048 × 2048", _gelu, 1),
    Program("the same, with a sum and its gradient", _gelu_with_gradient, 4),
    Program("96 × [256, 64] @ [64, 256]", _batched_product, 2),
    Program("argmax of 32 × 128,256", _argmax, 2),
    Program("top 50 of 32 × 128,256", _top_k),
    Program("LSTM of 128, 1,000 steps, with gradients", _lstm, 99),
    Program("clipping and AdamW, 200 tensors", _clipped_step, 59),
]


def measure_programs(device: Device, seconds: float) -> Iterator[dict[str, Any]]:
    """Each is recorded once, and its replays are timed."""
    for name, prepare, most_dispatches in PROGRAMS:
        work = prepare(device)
        with CommandRecorder(device) as recorder:
            results = work()  # Work whose results nobody holds may be left out.
            graph = recorder.capture()
        each = seconds_each({name: Case(graph.replay, 0.0, wait=device.synchronize)}, seconds)[name]
        dispatches = recorder.get_stats().op_count
        del results, graph, work
        yield {"name": name, "ms": 1e3 * each, "dispatches": dispatches, "most_dispatches": most_dispatches}
