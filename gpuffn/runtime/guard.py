"""What stands around every call into wgpu."""

import ctypes
import os
import sys
from types import TracebackType
from typing import Any

import wgpu

from gpuffn.errors import DeviceError, Error, OutOfMemoryError, StateError
from gpuffn.runtime import native

_LOST = "The device was lost. Its tensors and models are gone; new ones can be made on a new device."
_first_process: int | None = None


def _skip_native_exit_handlers() -> None:
    """Mesa's join threads that a forked child does not have, and crash or hang. Python's own have run by then."""
    libc = ctypes.CDLL(None)
    if hasattr(libc, "on_exit"):
        libc.on_exit(libc._exit, None)


def require_first_process() -> None:
    """A driver's threads do not survive a fork, so a child would wait for them for ever."""
    global _first_process
    if _first_process is None:
        _first_process = os.getpid()
        if sys.platform == "linux":
            os.register_at_fork(after_in_child=_skip_native_exit_handlers)
    if os.getpid() != _first_process:
        raise StateError("The GPU cannot be used in a fork of a process that has used it. Use the 'spawn' method.")


def is_loss(error: BaseException | None) -> bool:
    return "device is lost" in str(error)


class Guard:
    """In the right process, on a live device, with wgpu's errors turned into ours."""

    def __init__(self) -> None:
        self.device: Any = None
        self._saw_loss = False

    @property
    def is_lost(self) -> bool:
        return self._saw_loss or (self.device is not None and self.device.is_destroyed)

    def require_live(self) -> None:
        """A submit to a lost device aborts the process, so the calls just before it must be heard."""
        self._saw_loss |= native.reports.loss
        if self.is_lost:
            raise DeviceError(_LOST)

    def __enter__(self) -> None:
        require_first_process()
        native.reports.loss = False  # it may be another device's, and a lost one reports it at every call
        self.require_live()

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        is_wgpus = isinstance(error, wgpu.GPUError | RuntimeError) and not isinstance(error, Error)
        self._saw_loss |= native.reports.loss or (is_wgpus and is_loss(error))
        if self._saw_loss and (error is None or is_wgpus):
            raise DeviceError(_LOST) from error
        if isinstance(error, wgpu.GPUOutOfMemoryError):
            raise OutOfMemoryError(f"The device is out of memory: {error}") from error
        if is_wgpus:
            raise DeviceError(f"The device refused the work: {error}") from error
