"""A run's losses."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from gpuffn.plots import new_axes, save_plot


class Losses(list[float]):
    """The training loss of each step, in nats a token. `held_out` has the held-out loss after some numbers of steps."""

    def __init__(self, losses: Iterable[float] = (), held_out: Mapping[int, float] | None = None) -> None:
        super().__init__(losses)
        self.held_out = dict(held_out or {})

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draw them into an image file. It needs the plot extra."""
        axes = new_axes()
        axes.plot(range(len(self)), self, label="training")
        if self.held_out:
            axes.plot(list(self.held_out), list(self.held_out.values()), marker="o", label="held out")
        axes.set(xlabel="Steps taken", ylabel="Loss, nats a token", ylim=(0, None))
        axes.grid(alpha=0.3)
        axes.legend()
        save_plot(axes, Path(path))
