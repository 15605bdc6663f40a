"""A model's GPU time by kernel."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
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
    decode_steps: int = 0

    def add(self, recordings: Iterable[Mapping[str, float]], prompt_tokens: int) -> None:
        """One step. It is prefill if it has any of a prompt's tokens."""
        totals = self.prefill if prompt_tokens else self.decode
        for timings in recordings:
            for label, milliseconds in timings.items():
                totals[label] = totals.get(label, 0.0) + milliseconds
        self.prefill_tokens += prompt_tokens
        self.decode_steps += not prompt_tokens

    def __str__(self) -> str:
        phases = {
            f"Prefill, {self.prefill_tokens} tokens": self.prefill,
            f"Decode, {self.decode_steps} steps": self.decode,
        }
        tables = [f"{title}\n{format_profile_report(timings)}" for title, timings in phases.items() if timings]
        return "\n\n".join(tables) or "The model ran no step."


class Profiler:
    """A model's runner times its steps while this has an active profile."""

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
