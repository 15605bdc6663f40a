"""Ops as users call them: the cost of a call, the dispatches of common programs, and memory over a million ops.

The targets are for a GPU. With none: scripts/mock-gpu navi21 python -m benchmarks.ops
"""

import psutil

import gpuffn as gf
from benchmarks.report import Report
from gpuffn.bench.calls import ADDITION, BARE, measure_calls
from gpuffn.bench.programs import measure_programs

OPS = 1_000_000


def resident_bytes_after(ops):
    """The loop never waits for the GPU, and one op in five has a number that no earlier one had."""
    x = gf.zeros(256)
    y = gf.ones(256)
    for index in range(ops // 5):
        x = gf.tanh((x + y) * y - y) + 1 / (index + 1)
    return psutil.Process().memory_info().rss


def main():
    report = Report("ops")
    device = gf.default_device()
    calls = measure_calls(device, seconds=5)
    for name, microseconds in calls.items():
        report.add(name, microseconds, "µs")
    report.add(f"{ADDITION}, over bare wgpu-py", calls[ADDITION] / calls[BARE], "×", at_most=0.5)
    for row in measure_programs(device, seconds=0.5):
        report.add(f"{row['name']}: dispatches", row["dispatches"], at_most=row["most_dispatches"])
        report.add(f"{row['name']}: a replay", row["ms"], "ms")
    before = resident_bytes_after(OPS // 10)
    report.add("the process's growth over a million ops", (resident_bytes_after(OPS) - before) / 1e6, "MB", at_most=10)


if __name__ == "__main__":
    main()
