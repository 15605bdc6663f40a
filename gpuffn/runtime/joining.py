"""Within a custom function, a kernel's `run` joins the open recorder, as the op that it is a part of must."""

import contextvars
from collections.abc import Callable
from typing import Any, TypeVar

from gpuffn.runtime.current import open_recorder

T = TypeVar("T")
_is_joining = contextvars.ContextVar("is_joining", default=False)


def joining(work: Callable[[], T]) -> T:
    """Call `work` as the body of a custom function, or as its gradient."""

    def run() -> T:
        _is_joining.set(True)
        return work()

    return contextvars.copy_context().run(run)


def joined_recorder() -> Any:
    """The recorder that takes work which would otherwise be submitted at once, or None."""
    return open_recorder() if _is_joining.get() else None
