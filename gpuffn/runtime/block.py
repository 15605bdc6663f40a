"""A `with` block whose end Ctrl-C cannot skip.

Python may raise `KeyboardInterrupt` after `__enter__` has done its work, or before the first line of `__exit__`, where no
`try` can catch it. But a `with` statement holds its `__exit__` method for exactly as long as the block lasts. So each
statement gets a method object of its own, and if that is freed before the block has ended, the block is ended then.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable
from types import TracebackType
from typing import Any, Generic, TypeVar

from gpuffn.errors import Error

T = TypeVar("T")
Exit = Callable[[object, BaseException | None, TracebackType | None], None]


class _ExitMethod:
    def __get__(self, block: "Block[Any] | None", owner: type["Block[Any]"]) -> Exit:
        if block is None:  # `ExitStack` takes the method from the class
            return functools.partial(owner._exit)
        # Python would free a plain bound method before calling it.
        method = functools.partial(block._exit)
        block._exit_method = weakref.ref(method)
        return method


class Block(Generic[T]):
    """The base of a context manager that changes some state in `_begin`, and puts it right in `_end`."""

    _exit_method: weakref.ref[Exit] | None = None
    _watch: weakref.ref[Any] | None = None

    def _begin(self) -> T:
        raise NotImplementedError

    def _end(self, has_failed: bool) -> None:
        """Undo `_begin`. This call may follow a `_begin` or an `_end` that was cut short anywhere."""
        raise NotImplementedError

    def __enter__(self) -> T:
        # The statement has just looked up `__exit__`. No variable may hold that method, since a traceback would keep it.
        if self._exit_method and self._exit_method():
            self._watch = weakref.ref(self._exit_method(), self._abandon)
        return self._begin()

    __exit__ = _ExitMethod()

    def _exit(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._end(has_failed=error is not None)
        self._watch = None

    def _abandon(self, watch: object) -> None:
        self._watch = None
        with contextlib.suppress(Error):  # the exception that left the block is on its way to the caller
            self._end(has_failed=True)
