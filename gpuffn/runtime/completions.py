"""What is to happen on the host once the GPU has got to a point in its queue."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable


class Milestone:
    """All the work that was submitted between two waits."""

    def __init__(self) -> None:
        self.tasks: deque[Callable[[], object]] = deque()
        self.reached_at: float | None = None
        self.fence: object = None
        """What the back end waits for."""


class Completions:
    def __init__(self) -> None:
        self._milestones = deque([Milestone()])
        self._lock = threading.RLock()
        self._is_running = False

    def add(self, tasks: Iterable[Callable[[], object]]) -> Milestone:
        """Add tasks to the latest milestone. Call this right after a submit, with the device's lock held."""
        self._milestones[-1].tasks.extend(tasks)
        return self._milestones[-1]

    def close(self, fence: object) -> Milestone:
        """End the latest milestone and begin the next. Call this as a wait starts, with the device's lock held."""
        milestone = self._milestones[-1]
        milestone.fence = fence
        self._milestones.append(Milestone())
        return milestone

    def reach(self, milestone: Milestone) -> None:
        """Run every task up to `milestone`, in order, and then raise the first exception among them."""
        now = time.perf_counter()
        failures = []
        with self._lock:
            if self._is_running:  # a task is itself waiting, and the later ones must follow it
                return
            self._is_running = True
            try:
                while milestone.reached_at is None:
                    oldest = self._milestones[0]
                    if not oldest.tasks:
                        oldest.reached_at = now
                        self._milestones.popleft()
                        continue
                    try:
                        task = oldest.tasks.popleft()
                        task()
                    except Exception as failure:
                        failures.append(failure)
            finally:
                self._is_running = False
        if failures:
            raise failures[0]
