"""GPU timestamps by label."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from gpuffn.errors import DeviceError
from gpuffn.runtime.device import Device
from gpuffn.runtime.readback import Readback
from gpuffn.runtime.usage import Usage

_PASSES_PER_SET = 1024


class _QuerySet(NamedTuple):
    queries: Any
    labels: list[str]
    """The label of each pass, which has two queries: its beginning and its end."""


class Timer:
    def __init__(self, device: Device) -> None:
        if "timestamp-query" not in device.features:
            raise DeviceError(f"Profiling needs the feature 'timestamp-query', which {device} does not have")
        self._device = device
        self._sets: list[_QuerySet] = []

    def timestamps(self, label: str) -> dict[str, Any]:
        """The `timestamp_writes` of one more pass."""
        if not self._sets or len(self._sets[-1].labels) == _PASSES_PER_SET:
            query_set = self._device.wgpu.create_query_set(type="timestamp", count=2 * _PASSES_PER_SET)
            self._sets.append(_QuerySet(query_set, labels=[]))
        queries, labels = self._sets[-1]
        labels.append(label)
        end = 2 * len(labels) - 1
        return {"query_set": queries, "beginning_of_pass_write_index": end - 1, "end_of_pass_write_index": end}

    def start_reads(self) -> list[Readback]:
        return [self._start_read(queries, 2 * len(labels)) for queries, labels in self._sets]

    def _start_read(self, queries: Any, count: int) -> Readback:
        device = self._device
        resolved = device.allocate(8 * count, Usage.QUERY_RESOLVE | Usage.COPY_SRC)
        device.submit_commands(lambda encoder: encoder.resolve_query_set(queries, 0, count, resolved.buffer, 0))
        return Readback(device, resolved.nbytes).start(resolved, 0, resolved.nbytes)

    def timings(self, results: list[memoryview]) -> dict[str, float]:
        totals: dict[str, float] = defaultdict(float)
        tick_ms = self._device.backend.tick_ns / 1e6
        for (_, labels), data in zip(self._sets, results, strict=True):
            ticks = np.frombuffer(data, "<u8").reshape(-1, 2).tolist()
            for label, (begin, end) in zip(labels, ticks, strict=True):
                totals[label] += max(0, end - begin) * tick_ms
        return dict(totals)


def format_profile_report(timings: Mapping[str, float]) -> str:
    """A table of GPU time by label, the largest first."""
    total = sum(timings.values())
    rows = [*sorted(timings.items(), key=lambda item: -item[1]), ("total", total)]
    width = max(len(label) for label, _ in rows)
    lines = [f"{label:<{width}}  {ms:10.3f}  {ms / total if total else 0:6.1%}" for label, ms in rows]
    return "\n".join([f"{'label':<{width}}  {'GPU ms':>10}  {'share':>6}", *lines])
