"""How much work may go into one submit. Drivers reset a GPU that takes two seconds over one."""

import contextlib
import math
import time
from collections.abc import Callable

from gpuffn.errors import FileError
from gpuffn.runtime.adapter_cache import AdapterCache
from gpuffn.runtime.backends.base import Backend
from gpuffn.runtime.paths import SHADERS
from gpuffn.runtime.usage import Usage

LEAST = 1 << 30
MOST = 1 << 37
"""The bounds of a budget, in multiply-adds. Longer submits would gain nothing."""
_SECONDS = 0.1  # at the peak rate, so half a second for a kernel that reaches a fifth of it
_SAMPLE_SECONDS = 0.004
_GROUP_WORK = 64 * 4096


def multiply_add_rate(backend: Backend, require_live: Callable[[], None]) -> float:
    """Measure the multiply-adds in a second, with ever more work until that takes long enough to time."""
    device = backend.gpu
    module = device.create_shader_module(code=(SHADERS / "runtime/pace.wgsl").read_text(encoding="utf-8"))
    pipeline = device.create_compute_pipeline(label="pace", layout="auto", compute={"module": module})
    entries = [{"binding": 0, "resource": {"buffer": device.create_buffer(size=512, usage=Usage.STORAGE)}}]
    bind_group = device.create_bind_group(layout=pipeline.get_bind_group_layout(0), entries=entries)

    def seconds(workgroups: int) -> float:
        encoder = device.create_command_encoder()
        compute = encoder.begin_compute_pass()
        compute.set_pipeline(pipeline)
        compute.set_bind_group(0, bind_group)
        compute.dispatch_workgroups(min(workgroups, 256), -(-workgroups // 256))
        compute.end()
        start = time.perf_counter()
        device.queue.submit([encoder.finish()])
        backend.wait(backend.fence(), require_live)
        return time.perf_counter() - start

    for workgroups in (64, 256, 1024, 4096, 16384, 65536):
        taken = min(seconds(workgroups), seconds(workgroups))  # The first dispatch may compile.
        if taken > _SAMPLE_SECONDS:
            break
    return workgroups * _GROUP_WORK / taken


def work_budget(cache: AdapterCache, rate: Callable[[], float]) -> int:
    """The budget is kept between runs, since it decides where long sums are cut, and so the last bits of results."""
    budget = cache.read("budget").get("multiply_adds")
    if not (isinstance(budget, int) and LEAST <= budget <= MOST):
        nearest_power_of_two = 1 << round(math.log2(_SECONDS * rate()))
        budget = min(MOST, max(LEAST, nearest_power_of_two))
        with contextlib.suppress(FileError):
            cache.write("budget", {"multiply_adds": budget})
    return budget
