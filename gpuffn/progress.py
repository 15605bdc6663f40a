"""Progress bars, on standard error."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

_QUIET_SECONDS = 1.0


@contextlib.contextmanager
def progress_bar(description: str, total: int, show: bool = True) -> Iterator[Callable[[int], None]]:
    """Yields a function that advances the bar. Work that is over within a second shows none."""
    started, done = time.monotonic(), 0
    bar = None

    def advance(amount: int) -> None:
        nonlocal done, bar
        done += amount
        if bar is None and show and time.monotonic() - started > _QUIET_SECONDS:
            from rich.console import Console
            from rich.progress import Progress

            bar = Progress(console=Console(file=sys.stderr), redirect_stdout=False, redirect_stderr=False)
            bar.add_task(description, total=total, completed=done)
            bar.start()
        if bar is not None:
            bar.update(bar.task_ids[0], completed=done)

    try:
        yield advance
    finally:
        if bar is not None:
            bar.stop()
