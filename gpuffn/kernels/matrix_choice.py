"""Whether an adapter's matrix units are worth using. Some are slower than its other units, and only a timing can tell."""

import contextlib
import math
import os
import time

from gpuffn import checks
from gpuffn.errors import FileError, ShaderError
from gpuffn.formats.table import FORMATS
from gpuffn.kernels.matmul import record_matmul
from gpuffn.runtime.capabilities import Assuming
from gpuffn.runtime.device import Device
from gpuffn.runtime.graph import Graph
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import zeros
from gpuffn.runtime.weight import WeightBuffer

_TOPIC = "matrix-units"
_PRODUCTS = 4  # in one sample
_SAMPLES = 3
_NOISE_SECONDS = 0.0003  # a submit and its wait vary by this much


def _prompt_products(device: Device, on_matrices: bool) -> Graph:
    """On a large GPU they are Llama 8B's, at 512 tokens. A slower adapter gets smaller ones."""
    # A product is side³ / 8 multiply-adds, so a sample takes at most a quarter of a submit's budget.
    side = 2 ** (int(math.log2(device.work_budget // 2)) // 3)
    weight = WeightBuffer(device, FORMATS["q4_k"], (side, side))
    input = zeros((side // 8, side), device=device)
    recorder = CommandRecorder(device)
    with Assuming(device.own_capabilities._replace(prefers_matrices=on_matrices)):
        for _ in range(_PRODUCTS):
            record_matmul(recorder, input, [weight], recorder.empty(input.shape), label="timing", precision="fast")
    return recorder.capture()


def _seconds(graph: Graph) -> float:
    start = time.perf_counter()
    graph.replay()
    graph.device.wait(graph.device.milestone(), run_tasks=False)
    return time.perf_counter() - start


def time_matrix_units(device: Device) -> bool:
    """Whether they are faster, which is remembered. They win a tie, since they also round less."""
    try:
        graphs = [_prompt_products(device, on_matrices) for on_matrices in (True, False)]
        samples = [[_seconds(graph) for graph in graphs] for _ in range(_SAMPLES)]
        with_units, without = map(min, zip(*samples, strict=True))
        are_faster: bool = with_units <= without + _NOISE_SECONDS
    except ShaderError:
        are_faster = False
    with contextlib.suppress(FileError):
        device.adapter_cache.write(_TOPIC, {"faster": are_faster})
    return are_faster


def decide_on_matrix_units(device: Device) -> None:
    """Call before a fast product's schedule is chosen. The answer stays, since a model's last bits depend on it."""
    if not device.own_capabilities.matrix_units or device.own_capabilities.prefers_matrices is not None:
        return
    with device.lock:  # so that no other thread's work is timed
        known = device.adapter_cache.read(_TOPIC).get("faster")
        if setting := os.environ.get("GPUFFN_MATRIX_UNITS"):
            known = checks.choice("$GPUFFN_MATRIX_UNITS", setting, ("0", "1")) == "1"
        are_faster = known if isinstance(known, bool) else time_matrix_units(device)
        device.own_capabilities = device.own_capabilities._replace(prefers_matrices=are_faster)
