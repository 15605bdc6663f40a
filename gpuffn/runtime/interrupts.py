"""Ctrl-C may arrive between any two calls.

So a lock is only ever taken by `with` on the lock itself, a wait has no callback that is Python code, and state that
takes several steps to change is marked until the last. A context manager that has something to undo is a `Block`.

What is left is a Ctrl-C inside a finalizer, or inside Dawn's call to its pipeline cache, which Python prints and drops.
WebGPU's objects have finalizers, and a decode step runs several.
"""

import ctypes
import functools
import sys
import threading
from typing import Any


@functools.cache
def keep_interrupts_in_finalizers() -> None:
    earlier = sys.unraisablehook
    main = threading.main_thread().ident
    interrupt = functools.partial(
        ctypes.pythonapi.PyThreadState_SetAsyncExc, ctypes.c_ulong(main or 0), ctypes.py_object(KeyboardInterrupt)
    )

    class Again:
        """An interrupt that the hook itself raised would be dropped too. So its result raises one when it is freed."""

        __del__ = staticmethod(interrupt)

    def hook(unraisable: Any) -> object:
        if unraisable.exc_type is KeyboardInterrupt and threading.get_ident() == main and not sys.is_finalizing():
            return Again()
        is_finalizer = getattr(unraisable.object, "__qualname__", "") == "GPUObjectBase.__del__"
        is_half_made = is_finalizer and unraisable.exc_type is AttributeError
        return None if is_half_made else earlier(unraisable)  # Ctrl-C cut its `__init__` short

    sys.unraisablehook = hook
