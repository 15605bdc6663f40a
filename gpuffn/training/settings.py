"""The settings of a run, and its learning rate over time."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from gpuffn import checks
from gpuffn.errors import ArgumentError, ArgumentTypeError
from gpuffn.io.lora import MAX_RANK

_DECAYS: dict[str, Callable[[float], float]] = {
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "constant": lambda done: 1,
}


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
        whole = {"steps": (1, 10**8), "rank": (1, MAX_RANK), "batch_size": (1, 1 << 16), "seed": (0, 2**64 - 1)}
        whole |= {
            "layers": (1, 10**8),
            "warmup_steps": (0, 10**8),
            "max_length": (2, 1 << 21),
            "pack_tokens": (1, 1 << 21),
        }
        checked: dict[str, object] = {}
        for name in [*whole, "epochs", "alpha", "lr", "max_grad_norm", "dropout", "holdout", "weight_decay"]:
            if (value := getattr(self, name)) is None and (
                name == "max_grad_norm" or getattr(Settings, name, 0) is None
            ):
                continue
            if name in whole:
                checked[name] = checks.integer(name, value, *whole[name])
            elif name in ("dropout", "holdout", "weight_decay"):
                checked[name] = checks.real(name, value, 0.0, 0.99)
            else:
                checked[name] = checks.positive(name, value)
        if self.targets is not None:
            if isinstance(self.targets, str) or not isinstance(self.targets, Sequence) or not self.targets:
                raise ArgumentTypeError(f"targets must be a list of names such as 'q_proj', got {self.targets!r:.60}")
            checked["targets"] = sorted({checks.text("each of targets", each) for each in self.targets})
        vars(self).update(
            checked, shuffle=bool(self.shuffle), truncate=bool(self.truncate), formatted=bool(self.formatted)
        )
        checks.choice("schedule", "linear" if self.schedule is None else self.schedule, _DECAYS)
        is_rprop = checks.choice("optimizer", self.optimizer, ("adamw", "rprop")) == "rprop"
        if is_rprop and (self.warmup_steps or self.schedule not in (None, "constant") or self.weight_decay):
            raise ArgumentError(
                "Rprop adapts its own step sizes, so it takes no warmup_steps, schedule or weight_decay"
            )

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
        """As transformers' schedulers have it, where the first step is number 0."""
        steps = self.total_steps
        warmup = steps // 20 if self.warmup_steps is None else self.warmup_steps
        if step < warmup:
            return self.lr * step / warmup
        return float(self.lr * _DECAYS[self.schedule or "linear"]((step - warmup) / (steps - warmup)))
