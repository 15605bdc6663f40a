"""Mistakes that end the process under bare wgpu. Each runs in a process of its own: python -m tests.runtime.hazards NAME"""

import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

import gpuffn as gf
from tests.support.raw import increment

WEIGHT = np.eye(4)


def still_works(device=None):
    assert gf.run_rmsnorm(np.full(4, 2.0), np.ones(4), 0, device=device).numpy().tolist() == [1] * 4


def slow_work(device=None, count=12):
    x, weight = gf.tensor(np.ones((64, 1024)), device=device), gf.weight(np.eye(1024), device=device)
    with gf.CommandRecorder(device) as recorder:
        for _ in range(count):
            x = gf.record_linear(recorder, x, weight)
    return x


def dead_buffers():
    x, norm, other = gf.tensor(np.ones(4)), gf.tensor(np.ones(4)), gf.zeros(4)
    recorders = [gf.CommandRecorder() for _ in range(6)]
    pipeline, group = increment(x.device, x)
    recorders[4].record_dispatch(pipeline, group, 1)
    compute = recorders[5].begin_compute_pass()
    compute.set_pipeline(pipeline)
    compute.set_bind_group(0, group)
    compute.dispatch_workgroups(1)
    compute.end()
    for recorder in recorders[:3]:
        gf.record_rmsnorm(recorder, x, norm)
    recorders[2].get_encoder()
    recorders[3].copy(x, other)
    graph = recorders[0].capture()
    graph.replay()
    x.write(np.zeros(4))
    x.buffer.destroy()
    calls = [graph.replay, *(each.submit for each in recorders[1:]), x.numpy, lambda: x.write(np.ones(4))]
    for call in [*calls, lambda: gf.run_rmsnorm(x, norm)]:
        with pytest.raises(gf.Error, match="destroyed"):
            call()
        still_works()


def mapped_buffers():
    x, recorder = gf.tensor(np.ones(4)), gf.CommandRecorder()
    staging = recorder.create_temp_buffer(16, "MAP_READ | COPY_DST")
    recorder.get_encoder().copy_buffer_to_buffer(x.buffer, 0, staging, 0, 16)
    staging.map_sync("READ")
    with pytest.raises(gf.Error, match="mapped"):
        recorder.submit()
    still_works()


def a_finished_encoder():
    recorder = gf.CommandRecorder()
    recorder.get_encoder().finish()
    with pytest.raises(gf.Error):
        recorder.submit()
    still_works()


def empty_bindings():
    kernel = gf.Kernel(
        "@compute @workgroup_size(1) fn main() { y[0] = x[0]; }", bindings={"x": gf.Read(), "y": gf.Write()}
    )
    kernel.run(1, x=gf.zeros(0), y=(y := gf.zeros((3, 0))))
    with gf.CommandRecorder() as recorder:
        recorder.write(y, np.zeros((3, 0)))
        recorder.copy(y, gf.zeros((3, 0)))
        recorder.create_uniform_buffer(b"")
    assert y.numpy().shape == (3, 0)
    still_works()


def a_lost_device():
    device = gf.default_device()
    x, recorder = gf.tensor(np.ones(4)), gf.CommandRecorder()
    gf.record_rmsnorm(recorder, x, x)
    graph, waiting = recorder.capture(), gf.CommandRecorder()
    waiting.copy(x, gf.zeros(4))
    device.wgpu.destroy()
    for call in (graph.replay, waiting.submit, x.numpy, device.synchronize, lambda: gf.run_rmsnorm(x, x)):
        with pytest.raises(gf.DeviceError, match="lost"):
            call()
    assert gf.default_device() is not device
    still_works()


def a_lost_device_that_is_first_read():
    x = gf.tensor(np.ones(4))
    gf.default_device().wgpu.destroy()
    with pytest.raises(gf.DeviceError, match="lost"):
        x.numpy()
    still_works()


def a_device_that_the_driver_loses():
    """Under losing_driver.c."""
    for name in ("replay", "run", "read", "wait", "result"):
        device = gf.default_device()
        device.backend.can_be_lost = True
        x, recorder = gf.tensor(np.ones(4)), gf.CommandRecorder()
        gf.record_rmsnorm(recorder, x, x)
        graph = recorder.capture()
        still_works()
        reading = slow_work(count=1).start_read()
        os.environ["LOSE_DEVICE"] = "1"
        calls = {"replay": graph.replay, "run": partial(gf.run_rmsnorm, x, x), "read": x.numpy}
        calls |= {"write": partial(x.write, np.ones(4)), "wait": device.synchronize, "result": reading.result}
        for call in (calls[name], *calls.values()):
            with pytest.raises(gf.DeviceError, match="lost"):
                call()
        del os.environ["LOSE_DEVICE"]
        assert gf.default_device() is not device
    still_works()


def fork():
    x = gf.tensor(np.ones(4))
    gf.run_rmsnorm(x, x).numpy()
    if (child := os.fork()) == 0:
        for call in (x.numpy, lambda: gf.run_rmsnorm(x, x), lambda: gf.zeros(1), gf.Device):
            with pytest.raises(gf.StateError, match="fork"):
                call()
        del x
        sys.exit(7)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
    still_works()


def threads():
    def work(number):
        if number == 0:
            assert (slow_work().numpy() == 1).all()
        for step in range(60):
            assert gf.run_linear(np.full(4, 100 * number + step), WEIGHT).numpy().tolist() == [100 * number + step] * 4

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(6)))


def ctrl_c_in_a_wait():
    def interrupt(*_):
        raise KeyboardInterrupt

    signal.signal(signal.SIGALRM, interrupt)
    slow_work(count=1).numpy()
    for wait in (gf.Tensor.numpy, lambda x: x.device.synchronize()):
        x = slow_work()
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.005)
            wait(x)
            time.sleep(1)
        assert (x.numpy() == 1).all()


def leaving_with_work_in_flight():
    threading.Thread(target=slow_work().numpy, daemon=True).start()
    time.sleep(0.02)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
