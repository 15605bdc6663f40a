"""The device memory that a run needs."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import NamedTuple

from gpuffn.errors import OutOfMemoryError
from gpuffn.io.lora import Pair
from gpuffn.llm.dry_run import dry_run, in_gigabytes, readable, room_for
from gpuffn.llm.plan import Plan
from gpuffn.runtime.device import Device
from gpuffn.training.settings import Settings
from gpuffn.training.trainer import Trainer

_ADVICE = "Lower pack_tokens, max_length or the rank, or quantize."


class TrainingPlan(NamedTuple):
    """In bytes."""

    weights: int
    state: int
    """The LoRA, its gradient, the optimizer's state, and each layer's input."""
    scratch: list[int]
    tokens: int

    @classmethod
    def of(cls, plan: Plan, pairs: Mapping[str, Pair], settings: Settings, tokens: int) -> "TrainingPlan":
        def rehearse() -> Trainer:
            trainer = Trainer(plan.decoder, pairs, settings, tokens)
            trainer.rehearse()
            return trainer

        state, scratch = dry_run(plan.decoder.device, rehearse)
        training = cls(plan.weights, state, scratch, tokens)
        if plan.limit and not plan.limit.holds_beside(plan, [*scratch, state]):
            raise OutOfMemoryError(f"{training}, which does not fit {readable(plan.limit.nbytes)}. {_ADVICE}")
        return training

    @property
    def total(self) -> int:
        return self.weights + self.state + sum(self.scratch)

    def __str__(self) -> str:
        parts = in_gigabytes({"weights": self.weights, "state": self.state, "scratch": sum(self.scratch)})
        return f"Training needs an estimated {self.total / 1e9:,.2f} GB for packs of {self.tokens:,} tokens ({parts})"

    def fitting(self, device: Device, is_loaded: bool) -> AbstractContextManager[None]:
        """A block in which the run goes on, if it fits the device. With `is_loaded`, the weights are there already."""
        needed = self.total - self.weights if is_loaded else self.total
        return room_for(device, needed, str(self), _ADVICE)
