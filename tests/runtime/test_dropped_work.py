"""No result is read that the GPU never computed."""

import asyncio

import numpy as np
import pytest

import gpuffn as gf
from gpuffn.runtime.passes import ComputePass
from gpuffn.runtime.readback import Readback
from tests.runtime.dropping import DROPPED, assert_every_dropped_submit_is_an_error, drop_submit, expendable
from tests.runtime.test_submits import ADD_ONE
from tests.support.raw import increment


def read_an_upload():
    gf.tensor([1.0]).numpy()


def read_a_copy():
    y = gf.zeros(1)
    with gf.CommandRecorder() as recorder:
        recorder.write(y, [1.0])
    y.item()


def read_a_long_recording():
    x = gf.zeros(1, "u32")
    with gf.CommandRecorder() as recorder:
        for _ in range(3):
            ADD_ONE.record(recorder, 1, x=x, cost=x.device.work_budget)
    asyncio.run(x.numpy_async())


def read_a_raw_pass():
    x = gf.zeros(4)
    pipeline, group = increment(x.device, x)
    with gf.CommandRecorder() as recorder:
        compute = recorder.begin_compute_pass()
        compute.set_pipeline(pipeline)
        compute.set_bind_group(0, group)
        compute.dispatch_workgroups(1)
        compute.end()
    x.numpy()


def read_a_profile():
    if "timestamp-query" not in gf.default_device().features:
        pytest.skip("the device has no timestamps")
    with gf.CommandRecorder(profile=True) as recorder:
        ADD_ONE.record(recorder, 1, x=gf.zeros(1, "u32"))
    recorder.resolve_profile_timings()


@pytest.mark.parametrize("work", [read_an_upload, read_a_copy, read_a_long_recording, read_a_raw_pass, read_a_profile])
def test_a_dropped_submit_is_an_error(work, device):
    assert_every_dropped_submit_is_an_error(device, work)


def test_a_dropped_pass_is_an_error(device):
    """On Metal each pass is a command buffer of its own, which can fail while the rest of its submit runs."""
    x = gf.zeros(1, "u32")
    encode = ComputePass.encode
    with expendable(device) as patch:
        encoders = [device.wgpu.create_command_encoder()]  # the first pass goes here, and is never submitted

        def astray(step, encoder, *others):
            return encode(step, encoders.pop() if encoders else encoder, *others)

        patch.setattr(ComputePass, "encode", astray)
        with gf.CommandRecorder() as recorder:
            ADD_ONE.record(recorder, 1, x=x)
            recorder.copy(x, gf.zeros(1, "u32"))
            ADD_ONE.record(recorder, 1, x=x)
        with pytest.raises(gf.DeviceError, match=DROPPED):
            x.numpy()


def test_dropped_uploads_are_an_error(device):
    """So are the writes that precede a submit."""
    with expendable(device) as patch:
        with patch.context() as dropping:
            dropping.setattr(device.backend, "write", lambda *_: None)
            x = gf.tensor([5], "u32")
            ADD_ONE.run(1, x=x)
        x.device.synchronize()
        ADD_ONE.run(1, x=x)
        with pytest.raises(gf.DeviceError, match=DROPPED):
            x.numpy()


def test_a_stale_result_is_an_error(device):
    storage = gf.tensor([1.0]).memory.storage
    with expendable(device) as patch:
        readback = Readback(device, 4)
        readback.start(storage, 0, 4).result()
        drop_submit(patch, device, 0)
        with pytest.raises(gf.DeviceError, match=DROPPED):
            readback.start(storage, 0, 4).result()


def test_the_device_is_then_lost(monkeypatch):
    device = gf.Device()
    x = gf.tensor([1.0], device=device)
    drop_submit(monkeypatch, device, 0)
    for call in (x.numpy, x.numpy, device.synchronize, lambda: gf.zeros(1, device=device)):
        with pytest.raises(gf.DeviceError, match=DROPPED):
            call()
    assert device.guard.is_lost


@pytest.mark.parametrize("is_sent", [False, True])
def test_ctrl_c_at_a_submit_is_no_dropped_work_and_hides_none(is_sent, device):
    x = gf.zeros(1, "u32")
    submit = device.wgpu.queue.submit

    def interrupted(command_buffers):
        if is_sent:
            submit(command_buffers)
        raise KeyboardInterrupt

    with expendable(device) as patch:
        with patch.context() as interrupting, pytest.raises(KeyboardInterrupt):
            interrupting.setattr(device.wgpu.queue, "submit", interrupted)
            ADD_ONE.run(1, x=x)
        assert x.item() == is_sent
        drop_submit(patch, device, 0)
        ADD_ONE.run(1, x=x)
        with pytest.raises(gf.DeviceError, match=DROPPED):
            x.numpy()


def test_the_count_may_wrap(device):
    x = gf.zeros(1, "u32")
    with expendable(device) as patch:
        counter = device.pass_counter
        counter._attempted = counter._submitted = 2**32 - 3
        device.backend.write(counter._buffer, 0, np.array([2**32 - 3], np.uint32))
        for count in range(1, 4):
            ADD_ONE.run(1, x=x)
            assert x.item() == count
        drop_submit(patch, device, 0)
        with pytest.raises(gf.DeviceError, match=DROPPED):
            x.numpy()


def test_a_tensor_that_leaves_no_room_for_the_count(monkeypatch):
    device = gf.Device(limits={"max-buffer-size": 4096})
    x = gf.tensor(np.arange(1024), device=device)
    assert x.numpy().tolist() == list(range(1024))
    drop_submit(monkeypatch, device, 0)
    with pytest.raises(gf.DeviceError, match=DROPPED):
        x.numpy()


def test_an_adapter_that_computes_nothing_is_refused_unless_unverified(device, monkeypatch):
    """The drivers of `make test-drivers` are such."""
    monkeypatch.setattr(device.backend.bindings.GPUComputePassEncoder, "dispatch_workgroups", lambda *_: None)
    monkeypatch.setenv("GPUFFN_VERIFY", "1")
    with pytest.raises(gf.DeviceError, match="cannot be trusted"):
        gf.Device()
    monkeypatch.setenv("GPUFFN_VERIFY", "0")
    assert gf.zeros(1, device=gf.Device()).item() == 0
