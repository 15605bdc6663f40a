"""The signals that stop a run, and holding them back for a moment."""

import contextlib
import signal
import threading
from collections.abc import Iterator

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Ctrl-C waits for the end of the block, so that the weights, the optimizer and the count of steps agree."""
    numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else []
    arrived: list[int] = []
    handlers = {}
    try:
        for number in numbers:
            if callable(signal.getsignal(number)):
                handlers[number] = signal.signal(number, lambda got, _: arrived.append(got))
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    if arrived:
        signal.raise_signal(arrived[0])
