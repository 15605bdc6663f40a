"""Ctrl-C may arrive between any two calls.

So a lock is only ever taken by `with` on the lock itself, wgpu is given no callback that is Python code, and state that
takes several steps to change is marked until the last. What is left is a Ctrl-C inside a finalizer, which Python prints
and drops. wgpu's objects have finalizers, and a decode step runs several.
"""

import ctypes
import functools
import sys
import threading
from typing import Any

import wgpu


@functools.cache
def keep_interrupts_in_finalizers() -> None:
    earlier, main = sys.unraisablehook, threading.main_thread().ident
    interrupt = functools.partial(
        ctypes.pythonapi.PyThreadState_SetAsyncExc, ctypes.c_ulong(main or 0), ctypes.py_object(KeyboardInterrupt)
    )

    class Again:
        """Raised from the hook itself, it would be dropped too. The hook's result is freed once it has returned."""

        __del__ = staticmethod(interrupt)

    def hook(unraisable: Any) -> object:
        if unraisable.exc_type is KeyboardInterrupt and threading.get_ident() == main and not sys.is_finalizing():
            return Again()
        is_half_made = unraisable.exc_type is AttributeError and unraisable.object is wgpu.GPUObjectBase.__del__
        return None if is_half_made else earlier(unraisable)  # Ctrl-C cut its `__init__` short

    sys.unraisablehook = hook
