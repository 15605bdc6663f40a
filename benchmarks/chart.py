"""Draw docs/performance.png from the figures that the last `make bench` kept for the default adapter."""

import json

from matplotlib.figure import Figure

from benchmarks.report import Report
from tests.support import ROOT

PANELS = [
    ("smollm2", "decode, ", "SmolLM2 Q4_K_M decode, tokens/s (more is better)"),
    ("smollm2", "prefill, ", "Prefill of 64 tokens, tokens/s (more is better)"),
    ("ffn", "2048 × 8192, B = 1: ", "4-bit gate and up, B = 1, ms (less is better)"),
    ("ffn", "2048 × 8192, B = 32: ", "The same, B = 32, ms (less is better)"),
]


def main():
    figure = Figure(figsize=(11, 4.6), layout="constrained")
    for axes, (name, prefix, title) in zip(figure.subplots(2, 2).flat, PANELS, strict=True):
        kept = json.loads(Report(name).path.read_text())
        rows = {key.removeprefix(prefix): value for key, value in kept["rows"].items() if key.startswith(prefix)}
        rows = {key: value for key, value in rows.items() if " over " not in key and not key.startswith("of the")}
        bars = axes.barh(list(rows), list(rows.values()), color=["C0" if key == "gpuffn" else "0.65" for key in rows])
        axes.bar_label(bars, fmt="%.3g", padding=3)
        axes.set_title(title, fontsize=10)
        axes.margins(x=0.15)
        axes.invert_yaxis()
    figure.suptitle(f"{kept['adapter']}, {kept['driver'].split(' (')[0]}", fontsize=11)
    figure.savefig(ROOT / "docs" / "performance.png", dpi=90)


if __name__ == "__main__":
    main()
