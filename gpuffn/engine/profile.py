"""A model's GPU time by kernel."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from gpuffn.errors import StateError
from gpuffn.runtime.block import Block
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
        """Add the timings of one step. It counts as prefill if it has any of a prompt's tokens."""
        totals = self.prefill if prompt_tokens else self.decode
        for timings in recordings:
            for label, milliseconds in timings.items():
                totals[label] = totals.get(label, 0.0) + milliseconds
        if prompt_tokens:
            self.prefill_tokens += prompt_tokens
        else:
            self.decode_steps += 1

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

    def running(self, device: Device) -> Block[Profile]:
        Timer(device)  # This refuses a device that has no timestamps, before any step does.
        return _Running(self)


class _Running(Block[Profile]):
    def __init__(self, profiler: Profiler) -> None:
        self._profiler = profiler
        self._profile = Profile()

    def _begin(self) -> Profile:
        if self._profiler.active:
            raise StateError("This model is being profiled already")
        self._profiler.active = self._profile
        return self._profile

    def _end(self, has_failed: bool) -> None:
        if self._profiler.active is self._profile:
            self._profiler.active = None
