"""The open recorder: the one that an op joins when it names none. It belongs to one thread or task."""

import contextvars
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")
V = TypeVar("V")
_Entry = tuple[weakref.ref[Any], object]
"""A recorder and its owner. The reference is weak, so that a copy of the context does not keep a recorder alive."""
_stack: contextvars.ContextVar[tuple[_Entry, ...]] = contextvars.ContextVar("recorders", default=())


def _owner() -> object:
    """A new task or thread may start with a copy of the context, and must not take the recorder along with it."""
    asyncio = sys.modules.get("asyncio")
    if asyncio and asyncio._get_running_loop():
        return id(asyncio.current_task()), threading.get_ident()
    return threading.get_ident()


def push(recorder: object) -> None:
    entry = (weakref.ref(recorder), _owner())
    _stack.set((*_stack.get(), entry))


def remove(recorder: object) -> None:
    """Take a recorder off the stack, along with any that have been freed."""
    kept = [(reference, owner) for reference, owner in _stack.get() if reference() not in (recorder, None)]
    _stack.set(tuple(kept))


def open_recorder() -> Any:
    for reference, owner in reversed(_stack.get()):
        recorder = reference()
        if recorder and recorder.status.state == "open" and owner == _owner():
            return recorder
    return None


def with_value(variable: contextvars.ContextVar[V], value: V, work: Callable[[], T]) -> T:
    """Call `work` with `variable` set to `value`. Whatever ends it, nothing is left to undo."""
    context = contextvars.copy_context()
    context.run(variable.set, value)
    return context.run(work)


def within(recorder: object, work: Callable[[], T]) -> T:
    """Call `work` with `recorder` as the open one. Whatever ends it, nothing is left to undo."""

    def opened() -> T:
        push(recorder)
        return work()

    return contextvars.copy_context().run(opened)
