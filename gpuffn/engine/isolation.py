"""Keeps the engine's work apart from the caller's own tensor ops."""

import contextvars
from collections.abc import Callable
from typing import TypeVar

from gpuffn.runtime import current
from gpuffn.runtime.tape import untracked

T = TypeVar("T")


def isolated(work: Callable[[], T]) -> T:
    """Call `work` with no open recorder and no tape. It has a copy of the context, so Ctrl-C leaves nothing to undo."""

    def run() -> T:
        while recorder := current.open_recorder():
            current.remove(recorder)
        return untracked(work)

    return contextvars.copy_context().run(run)
