"""A driver that drops work and reports success, as Metal does when memory is short."""

import contextlib
import itertools

import pytest

import gpuffn as gf
from gpuffn.runtime import device as device_module
from gpuffn.runtime.guard import Guard
from gpuffn.runtime.pass_counter import PassCounter

DROPPED = "The driver dropped some of the work"


@contextlib.contextmanager
def expendable(device):
    """A block after which `device` is as good as before, which saves compiling every shader on a new one."""
    device.synchronize()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(device_module, "_default", device_module._default)
        patch.setattr(device, "guard", Guard(device.backend))
        patch.setattr(device, "pass_counter", PassCounter(device.backend))
        yield patch
        with device.lock, contextlib.suppress(gf.DeviceError):
            device.queue.flush()  # What is left belongs to this block's counter.


def drop_submit(patch, device, dropped):
    """Drop the submit numbered `dropped`, from 0. Returns a list that grows with each submit."""
    submit = device.wgpu.queue.submit
    submits = []

    def dropping(command_buffers):
        submit([] if len(submits) == dropped else command_buffers)
        submits.append(command_buffers)

    patch.setattr(device.wgpu.queue, "submit", dropping)
    return submits


def assert_every_dropped_submit_is_an_error(device, work, prepare=lambda: None):
    """Run `work` once for each of its submits, without that one. Returns their number."""
    for dropped in itertools.count():
        with expendable(device) as patch:
            prepare()
            submits = drop_submit(patch, device, dropped)
            try:
                work()
            except gf.DeviceError as error:
                assert DROPPED in str(error)
                assert len(submits) > dropped
                continue
        assert len(submits) == dropped > 0, f"submit {dropped} of {len(submits)} was dropped, and nothing was raised"
        return dropped
