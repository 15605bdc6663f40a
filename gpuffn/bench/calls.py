"""What small calls cost as users make them, with no recorder and no graph. Most of it is the host's time."""

import functools
import itertools
from collections.abc import Callable

import numpy as np

from gpuffn import nn, optim
from gpuffn.bench.timing import median_seconds
from gpuffn.ops.elementwise import relu
from gpuffn.ops.gradients import value_and_grad
from gpuffn.ops.losses import cross_entropy
from gpuffn.runtime.device import Device
from gpuffn.runtime.paths import SHADERS
from gpuffn.runtime.tensor import tensor
from gpuffn.runtime.usage import STORAGE_USAGE

Call = Callable[[], object]
BARE = "one dispatch through bare wgpu-py"
ADDITION = "x + y"
_VALUES = 1024
_OPS_IN_A_SAMPLE = 500
_STEPS_IN_A_SAMPLE = 10


def bare_addition(device: Device) -> Call:
    """A buffer, a bind group, a pass and a submit."""
    gpu = device.wgpu
    module = gpu.create_shader_module(code=(SHADERS / "bench/add.wgsl").read_text(encoding="utf-8"))
    pipeline = gpu.create_compute_pipeline(layout="auto", compute={"module": module})
    layout = pipeline.get_bind_group_layout(0)
    operands = [gpu.create_buffer(size=4 * _VALUES, usage=STORAGE_USAGE) for _ in range(2)]

    def add() -> None:
        buffers = [*operands, gpu.create_buffer(size=4 * _VALUES, usage=STORAGE_USAGE)]
        entries = [{"binding": index, "resource": {"buffer": buffer}} for index, buffer in enumerate(buffers)]
        bind_group = gpu.create_bind_group(layout=layout, entries=entries)
        encoder = gpu.create_command_encoder()
        compute = encoder.begin_compute_pass()
        compute.set_pipeline(pipeline)
        compute.set_bind_group(0, bind_group)
        compute.dispatch_workgroups(_VALUES // 64)
        compute.end()
        gpu.queue.submit([encoder.finish()])

    return add


def training_step(device: Device) -> Call:
    """An MLP of 784, 256, 128 and 10 on a batch of 64, with cross-entropy and AdamW."""
    rng = np.random.default_rng(0)
    images = tensor(rng.random((64, 784)), device=device)
    labels = tensor(rng.integers(10, size=64), device=device)
    first, second, last = [nn.Linear(*sizes, device=device) for sizes in itertools.pairwise((784, 256, 128, 10))]
    parameters = [*first.parameters(), *second.parameters(), *last.parameters()]
    optimizer = optim.AdamW(parameters)

    def step() -> None:
        _, grads = value_and_grad(lambda: cross_entropy(last(relu(second(relu(first(images))))), labels), parameters)
        optimizer.step(grads)

    return step


def _repeat(device: Device, call: Call, times: int) -> None:
    for _ in range(times):
        call()
    device.synchronize()


def measure_calls(device: Device, seconds: float) -> dict[str, float]:
    """The microseconds of each call, in a loop that waits for the GPU only at its end."""
    x = tensor(np.ones(_VALUES), device=device)
    y = tensor(np.ones(_VALUES), device=device)
    numbers = itertools.count(0.5)
    calls: dict[str, tuple[Call, int]] = {
        BARE: (bare_addition(device), _OPS_IN_A_SAMPLE),
        ADDITION: (lambda: x + y, _OPS_IN_A_SAMPLE),
        "x += y": (lambda: x.__iadd__(y), _OPS_IN_A_SAMPLE),
        "x * t, with a new number each time": (lambda: x * next(numbers), _OPS_IN_A_SAMPLE),
        "x.sum()": (x.sum, _OPS_IN_A_SAMPLE),
        "an MLP's training step": (training_step(device), _STEPS_IN_A_SAMPLE),
    }
    loops = {name: functools.partial(_repeat, device, call, times) for name, (call, times) in calls.items()}
    medians = median_seconds(loops, seconds, least=3)
    return {name: 1e6 * medians[name] / times for name, (_, times) in calls.items()}
