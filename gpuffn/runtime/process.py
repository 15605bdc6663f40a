"""Only the process that first used a GPU may use it."""

import ctypes
import os
import sys

from gpuffn.errors import StateError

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
