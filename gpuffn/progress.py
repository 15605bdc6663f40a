"""Progress, on standard error."""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, TextIO, cast

_QUIET_SECONDS = 1.0


class _Dispensable:
    """A stream that drops what cannot be written."""

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        if self._stream is None:
            return len(text)
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError:
            _discard_pending(self._stream)
        return len(text)

    def flush(self) -> None:
        """Each write has done so."""


def _discard_pending(stream: TextIO) -> None:
    """Python would try the same text again at its exit, and then end with a status of failure."""
    with contextlib.suppress(OSError), open(os.devnull, "wb") as nowhere:  # noqa: PTH123 (it is a device)
        descriptor = stream.fileno()
        original = os.dup(descriptor)
        try:
            os.dup2(nowhere.fileno(), descriptor)
            stream.flush()
        finally:
            os.dup2(original, descriptor)
            os.close(original)


def standard_error() -> TextIO:
    """For progress. Long work must outlive a reader that has gone, as `head` does, and a log on a full disk."""
    return cast(TextIO, _Dispensable(sys.stderr))


@contextlib.contextmanager
def progress_bar(description: str, total: int | None, show: bool = True) -> Iterator[Callable[[int], None]]:
    """Yields a function that advances the bar. Work that is over within a second shows none."""
    started, done = time.monotonic(), 0
    bar = None

    def advance(amount: int) -> None:
        nonlocal done, bar
        done += amount
        if bar is None and show and time.monotonic() - started > _QUIET_SECONDS:
            from rich.console import Console
            from rich.progress import MofNCompleteColumn, Progress, TextColumn

            # With no total, a count is all that there is to show.
            columns = [TextColumn(description), MofNCompleteColumn()] if total is None else []
            console = Console(file=standard_error())
            bar = Progress(*columns, console=console, redirect_stdout=False, redirect_stderr=False)
            bar.add_task(description, total=total, completed=done)
            bar.start()
        if bar is not None:
            bar.update(bar.task_ids[0], completed=done)

    try:
        yield advance
    finally:
        if bar is not None:
            bar.stop()
