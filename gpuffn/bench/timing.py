"""Wall-clock medians."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

from gpuffn.runtime.graph import Graph

Key = TypeVar("Key")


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


def replaying(graph: Graph) -> Callable[[], None]:
    def run() -> None:
        graph.replay()
        graph.device.synchronize()

    return run
