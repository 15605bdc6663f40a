"""Plots, through matplotlib from the plot extra."""

from pathlib import Path
from typing import Any

from gpuffn.errors import ArgumentError, UnsupportedError


def new_axes() -> Any:
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise UnsupportedError("Plotting needs matplotlib: install gpuffn with its plot extra, gpuffn[plot]") from error
    return Figure(figsize=(7.5, 4.5), layout="constrained").subplots()


def save_plot(axes: Any, path: Path) -> None:
    try:
        axes.figure.savefig(path, dpi=110)
    except (OSError, ValueError) as error:
        raise ArgumentError(
            f"the plot's path must be an image file that can be written, got {path}: {error}"
        ) from error
