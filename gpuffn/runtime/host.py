"""The host's memory and cores, which are also the device's on a software adapter."""

import contextlib
import os
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")
_SPARE_BYTES = 256 << 20
_LLVMPIPE_MAX_THREADS = 32


def total_host_bytes() -> int:
    return int(psutil.virtual_memory().total)


def free_host_bytes(promised: int) -> int:
    """The free memory, less what this process was `promised` and has not touched, which the system does not count."""
    free = int(psutil.virtual_memory().available)
    with contextlib.suppress(OSError, ValueError, KeyError):  # There may be no container, or no limit on it.
        used = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
        limit = int((_CGROUP / "memory.max").read_text())
        free = min(free, limit - int(used["anon"]) - int(used["shmem"]))
    untouched = max(0, promised - int(psutil.Process().memory_info().rss))
    return max(0, free - _SPARE_BYTES - untouched)


def _native_threads() -> set[int]:
    return {thread.id for thread in psutil.Process().threads()} - {thread.native_id for thread in threading.enumerate()}


@contextlib.contextmanager
def spreading_llvmpipe_threads() -> Iterator[None]:
    """Keep the workers that llvmpipe starts in this block on different cores.

    A dispatch of a small model is over in a fraction of a millisecond. In a virtual machine Linux wakes all the
    workers on the waker's core and does not move them in that time, so they would run one after another.
    """
    if sys.platform != "linux" or "LP_NUM_THREADS" in os.environ:
        yield
        return
    before = _native_threads()
    yield
    cores = sorted(os.sched_getaffinity(0))
    count = min(len(cores), _LLVMPIPE_MAX_THREADS)
    # The first is the queue's thread. Each pool of workers has consecutive ids.
    workers = sorted(_native_threads() - before)[1:]
    if len(workers) < count:
        return
    for index, thread in enumerate(workers):
        with contextlib.suppress(OSError):
            os.sched_setaffinity(thread, cores[index % count :: count])
