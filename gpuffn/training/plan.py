"""The device memory that a run needs."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from gpuffn.engine.isolation import isolated
from gpuffn.errors import OutOfMemoryError
from gpuffn.io.lora import Pair
from gpuffn.llm.plan import Plan
from gpuffn.runtime.device import Device
from gpuffn.training.settings import Settings
from gpuffn.training.trainer import Trainer


class TrainingPlan(NamedTuple):
    """In bytes."""

    weights: int
    state: int
    """The LoRA, its gradient, the optimizer's state, and each layer's input."""
    scratch: list[int]
    tokens: int

    @classmethod
    def of(cls, plan: Plan, pairs: Mapping[str, Pair], settings: Settings, tokens: int) -> "TrainingPlan":
        device = plan.decoder.device
        before, trainer = device.allocated_bytes, Trainer(plan.decoder, pairs, settings, tokens)
        scratch = isolated(trainer.rehearse)
        return cls(plan.weights, device.allocated_bytes - before - sum(scratch), scratch, tokens)

    @property
    def total(self) -> int:
        return self.weights + self.state + sum(self.scratch)

    def __str__(self) -> str:
        parts = {"weights": self.weights, "state": self.state, "scratch": sum(self.scratch)}
        listed = ", ".join(f"{name} {size / 1e9:,.2f}" for name, size in parts.items())
        return f"Training needs an estimated {self.total / 1e9:,.2f} GB for packs of {self.tokens:,} tokens ({listed})"

    @contextlib.contextmanager
    def fitting(self, device: Device, is_loaded: bool) -> Iterator[None]:
        """Refuse, with the estimate, what is known not to fit, and what the driver will not allocate in this block."""
        try:
            if (free := device.free_bytes) is not None and self.total - self.weights * is_loaded > free:
                raise OutOfMemoryError(f"{device.info.name} has room for {free / 1e9:,.2f} GB more")
            yield
        except OutOfMemoryError as error:
            raise OutOfMemoryError(
                f"{self}. {error}. Lower pack_tokens, max_length or the rank, or quantize."
            ) from error
