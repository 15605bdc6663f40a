"""Threads that may call into WebGPU while the program does something else."""

import _thread
import atexit
import os
import threading
from collections.abc import Callable

busy = threading.RLock()
"""A background thread holds this lock while it works. A fork or an exit in the middle would hang or crash."""

atexit.register(busy.acquire)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=busy.acquire, after_in_parent=busy.release, after_in_child=busy.release)


def start(work: Callable[[], None]) -> bool:
    """Start a thread, and return whether that worked. It fails once the interpreter is ending."""
    try:
        _thread.start_new_thread(work, ())  # Ctrl-C inside `Thread.start` may leave the new thread stuck.
    except RuntimeError:
        return False
    return True
