"""What the benchmarks share: their rows, and where the figures go."""

import json
import platform
from pathlib import Path

import gpuffn as gf

RESULTS = Path(__file__).parents[1] / ".cache" / "benchmarks"


def processor():
    lines = Path("/proc/cpuinfo").read_text().splitlines() if Path("/proc/cpuinfo").exists() else []
    names = [line.split(":")[1].strip() for line in lines if line.startswith("model name")]
    return f"{len(names)} × {names[0]}" if names else platform.processor()


class Report:
    """Prints each figure as it comes, and keeps them all as JSON."""

    def __init__(self, name):
        self.info, self.rows = gf.default_device().info, {}
        self.path = RESULTS / f"{name} {self.info.backend} {self.info.driver.split(' (')[0]}.json"
        print(f"\n{name}: {self.info.name}, {self.info.driver}; {processor()}", flush=True)

    def add(self, name, value, unit="", at_least=None, at_most=None):
        verdict = ""
        if at_least is not None:
            verdict = f"(at least {at_least}: {'met' if value >= at_least else 'MISSED'})"
        if at_most is not None:
            verdict = f"(at most {at_most}: {'met' if value <= at_most else 'MISSED'})"
        print(f"  {name:<72}{value:>11.4g} {unit} {verdict}".rstrip(), flush=True)
        self.rows[name] = value
        RESULTS.mkdir(parents=True, exist_ok=True)
        self.path.write_text(json.dumps({"adapter": self.info.name, "driver": self.info.driver, "rows": self.rows}))

    def skip(self, name, reason):
        print(f"  {name}: not measured, {reason}", flush=True)
