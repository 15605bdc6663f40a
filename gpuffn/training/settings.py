"""The settings of a run, and its learning rate over time."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from gpuffn import checks
from gpuffn.errors import ArgumentError, ArgumentTypeError
from gpuffn.io.lora import MAX_RANK
from gpuffn.progress import standard_error

_DECAYS: dict[str, Callable[[float], float]] = {
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "constant": lambda done: 1,
}
_INTEGER_RANGES = {
    "steps": (1, 10**8),
    "rank": (1, MAX_RANK),
    "batch_size": (1, 1 << 16),
    "seed": (0, 2**64 - 1),
    "layers": (1, 10**8),
    "warmup_steps": (0, 10**8),
    "max_length": (2, 1 << 21),
    "pack_tokens": (1, 1 << 21),
}
_POSITIVES = ("epochs", "alpha", "lr", "max_grad_norm")
_FRACTIONS = ("dropout", "holdout", "weight_decay")
_FLAGS = ("shuffle", "truncate", "formatted")


def _checked_targets(targets: object) -> list[str]:
    if isinstance(targets, str) or not isinstance(targets, Sequence) or not targets:
        raise ArgumentTypeError(f"targets must be a list of names such as 'q_proj', got {targets!r:.60}")
    return sorted({checks.text("each of targets", each) for each in targets})


@dataclass(frozen=True)
class Settings:
    """All that decides a run's result, beside its model and its data. `finetune` describes each."""

    steps: int | None = None
    epochs: float | None = None
    rank: int | None = None
    alpha: float | None = None
    lr: float = 2e-4
    batch_size: int = 4
    optimizer: str = "adamw"
    seed: int = 0
    targets: Sequence[str] | None = None
    layers: int | None = None
    dropout: float = 0.0
    warmup_steps: int | None = None
    schedule: str | None = None
    weight_decay: float = 0.0
    max_grad_norm: float | None = 1.0
    shuffle: bool = True
    holdout: float | None = None
    max_length: int | None = None
    truncate: bool = False
    formatted: bool = False
    pack_tokens: int = 1024

    def __post_init__(self) -> None:
        if (self.steps is None) == (self.epochs is None):
            given = "neither" if self.steps is None else "both"
            raise ArgumentError(f"One of steps and epochs must say how long to train, got {given}")
        # A checkpoint stores the settings as JSON, so each is kept as a plain value.
        vars(self).update(self._checked_numbers())
        vars(self).update({name: bool(getattr(self, name)) for name in _FLAGS})
        if self.targets is not None:
            vars(self)["targets"] = _checked_targets(self.targets)
        if self.schedule is not None:
            checks.choice("schedule", self.schedule, _DECAYS)
        checks.choice("optimizer", self.optimizer, ("adamw", "rprop"))
        has_schedule = self.warmup_steps or self.schedule not in (None, "constant")
        if self.optimizer == "rprop" and (has_schedule or self.weight_decay):
            raise ArgumentError(
                "Rprop adapts its own step sizes, so it takes no warmup_steps, schedule or weight_decay"
            )

    def _checked_numbers(self) -> dict[str, float]:
        checked: dict[str, float] = {}
        for name in (*_INTEGER_RANGES, *_POSITIVES, *_FRACTIONS):
            value = getattr(self, name)
            is_optional = getattr(Settings, name) is None or name == "max_grad_norm"
            if value is None and is_optional:
                continue
            if name in _INTEGER_RANGES:
                checked[name] = checks.integer(name, value, *_INTEGER_RANGES[name])
            elif name in _POSITIVES:
                checked[name] = checks.positive(name, value)
            else:
                checked[name] = checks.real(name, value, 0.0, 0.99)
        return checked

    def for_examples(self, count: int) -> "Settings":
        """These settings with `steps` in place of `epochs`, for a run on `count` examples."""
        if self.epochs is None:
            return self
        # Without the rounding, a tenth of 30 examples would be a little over 3.
        steps = math.ceil(round(self.epochs * count, 6) / self.batch_size)
        return replace(self, steps=max(1, steps), epochs=None)

    @property
    def total_steps(self) -> int:
        assert self.steps is not None, "for_examples comes first"
        return self.steps

    def lr_at(self, step: int) -> float:
        """The learning rate as transformers' schedulers have it, where the first step is number 0."""
        steps = self.total_steps
        warmup = steps // 20 if self.warmup_steps is None else self.warmup_steps
        if step < warmup:
            return self.lr * step / warmup
        decay = _DECAYS[self.schedule or "linear"]
        return float(self.lr * decay((step - warmup) / (steps - warmup)))


class Keeping(NamedTuple):
    """What a run does beside training. None of it changes the weights."""

    out: Path | None = None
    resume: bool = False
    overwrite: bool = False
    save_every: int = 50
    eval_every: int | None = None
    progress: bool = True

    def note(self, text: str) -> None:
        """Tell the user how the run is going, if they asked for that."""
        if self.progress:
            print(text, file=standard_error(), flush=True)
