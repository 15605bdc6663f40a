"""What a device remembers of the calls that were recorded on it. runtime/tracing.py says how that is used."""

from collections.abc import Hashable
from typing import Any

_MOST_TRACES = 4096
_MOST_SIGHTINGS = 16384


class KnownCalls:
    """The traces, and the calls seen so far. Both tables are bounded, and an ever-changing number fills only the second."""

    def __init__(self) -> None:
        self.traces: dict[Hashable, Any] = {}
        self._may_trace: dict[int, bool] = {}
        """The key is the hash of a signature that has no trace. A collision only changes when a call is traced."""

    def should_trace(self, key: Hashable) -> bool:
        """Note a call that has no trace. Returns whether it has come before, and may have one."""
        if len(self._may_trace) >= _MOST_SIGHTINGS:
            self._may_trace.clear()
        digest = hash(key)
        is_repeat = digest in self._may_trace
        return self._may_trace.setdefault(digest, True) and is_repeat

    def add(self, key: Hashable, trace: object | None) -> None:
        """Keep a call's trace. With None for a trace, the call is not tried again."""
        if trace is None:
            self._may_trace[hash(key)] = False
            return
        if len(self.traces) >= _MOST_TRACES:
            self.traces.clear()
        self.traces[key] = trace
