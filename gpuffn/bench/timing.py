"""Wall-clock medians."""

import statistics
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import TypeVar

from gpuffn.runtime.device import Device
from gpuffn.verify.case import Case

Key = TypeVar("Key")
_SAMPLE_SECONDS = 0.02


def median_seconds(work: Mapping[Key, Callable[[], object]], seconds: float = 1.0, least: int = 5) -> dict[Key, float]:
    """Time each piece of work in turn, so that a change in the machine's load falls on all of them alike.

    One untimed round comes first; then `least` rounds, and more until `seconds` have passed.
    """
    for run in work.values():
        run()
    samples: dict[Key, list[float]] = {key: [] for key in work}
    deadline, rounds = time.perf_counter() + seconds, 0
    while rounds < least or time.perf_counter() < deadline:
        rounds += 1
        for key, run in work.items():
            start = time.perf_counter()
            run()
            samples[key].append(time.perf_counter() - start)
    return {key: statistics.median(times) for key, times in samples.items()}


def _run_and_wait(case: Case, times: int) -> None:
    for _ in range(times):
        case.run()
    case.wait()


def seconds_each(cases: Mapping[Key, Case], seconds: float = 1.0) -> dict[Key, float]:
    """The median time of one op, for cases that are timed in turn.

    A wait takes longer than a GPU does over most ops, so a sample queues several runs before its one wait.
    """
    once = median_seconds({key: partial(_run_and_wait, case, 1) for key, case in cases.items()}, 0, least=1)
    times = {key: max(1, round(_SAMPLE_SECONDS / each)) for key, each in once.items()}
    medians = median_seconds({key: partial(_run_and_wait, case, times[key]) for key, case in cases.items()}, seconds)
    return {key: medians[key] / times[key] / case.repeats for key, case in cases.items()}


def uncacheable_bytes(device: Device) -> int:
    """Well over the last-level cache of any CPU core or GPU."""
    return (512 << 20) if device.info.kind == "discrete" else (96 << 20)
