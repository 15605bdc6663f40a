"""A model's GPU time by kernel."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from gpuffn.errors import StateError
from gpuffn.runtime.device import Device
from gpuffn.runtime.profiling import Timer, format_profile_report


@dataclass
class Profile:
    """GPU milliseconds by label. Printing it gives a table for prefill and one for decode."""

    prefill: dict[str, float] = field(default_factory=dict)
    decode: dict[str, float] = field(default_factory=dict)
    prefill_tokens: int = 0
    """A prompt's last token is not among them: it takes a decode step, which gives the first new token."""
    decode_steps: int = 0

    def add_prefill(self, timings: Mapping[str, float], tokens: int) -> None:
        _add(self.prefill, timings)
        self.prefill_tokens += tokens

    def add_decode(self, *timings: Mapping[str, float]) -> None:
        """One step, which may have been several recordings."""
        for each in timings:
            _add(self.decode, each)
        self.decode_steps += 1

    def __str__(self) -> str:
        phases = {
            f"Prefill, {self.prefill_tokens} tokens": self.prefill,
            f"Decode, {self.decode_steps} steps": self.decode,
        }
        tables = [f"{title}\n{format_profile_report(timings)}" for title, timings in phases.items() if timings]
        return "\n\n".join(tables) or "The model ran no step."


def _add(totals: dict[str, float], timings: Mapping[str, float]) -> None:
    for label, milliseconds in timings.items():
        totals[label] = totals.get(label, 0.0) + milliseconds


class Profiler:
    """All of a model's runners share one, and time their steps while it has an active profile."""

    def __init__(self) -> None:
        self.active: Profile | None = None

    @contextlib.contextmanager
    def running(self, device: Device) -> Iterator[Profile]:
        Timer(device)  # refuses a device that has no timestamps, before any step does
        if self.active:
            raise StateError("This model is being profiled already")
        try:
            self.active = profile = Profile()
            yield profile
        finally:
            self.active = None
