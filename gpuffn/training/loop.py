"""The steps of a run, with its evaluations, its saves and its reports of progress."""

import math
import time
import warnings
from collections.abc import Callable, Sequence

import numpy as np

from gpuffn.errors import FileError, NumericalError
from gpuffn.io.lora import LoRA
from gpuffn.training import checkpoints
from gpuffn.training.data import Data
from gpuffn.training.losses import Losses
from gpuffn.training.settings import Keeping
from gpuffn.training.signals import uninterrupted
from gpuffn.training.trainer import Trainer

_REPORT_SECONDS = 2.0


class _Progress:
    """The work since the last report."""

    def __init__(self, steps_taken: int, total_steps: int) -> None:
        self._started = time.monotonic()
        self._first_step = steps_taken
        self._total_steps = total_steps
        self._reported_steps = steps_taken
        self._tokens = 0
        self._seconds = 0.0

    def add(self, tokens: int, seconds: float) -> None:
        self._tokens += tokens
        self._seconds += seconds

    def report_if_due(self, losses: Sequence[float]) -> str | None:
        taken = len(losses)
        if self._seconds < _REPORT_SECONDS and taken < self._total_steps:
            return None
        seconds_a_step = (time.monotonic() - self._started) / (taken - self._first_step)
        minutes_left = seconds_a_step * (self._total_steps - taken) / 60
        recent = losses[self._reported_steps :]
        report = (
            f"Step {taken:,} of {self._total_steps:,}: loss {math.fsum(recent) / len(recent):.4f}, "
            f"{self._tokens / self._seconds:,.0f} tokens/s, {minutes_left:,.1f} min left"
        )
        self._reported_steps = taken
        self._tokens = 0
        self._seconds = 0.0
        return report


class TrainingLoop:
    """It goes on from the steps that `losses` has, and adds to it."""

    def __init__(self, trainer: Trainer, data: Data, keeping: Keeping, losses: Losses) -> None:
        self._trainer = trainer
        self._data = data
        self._keeping = keeping
        self._losses = losses

    def run(self, total_steps: int, save: Callable[[LoRA], None]) -> None:
        eval_every = self._keeping.eval_every or max(10, total_steps // 10)
        first_step = len(self._losses)
        progress = _Progress(first_step, total_steps)
        for step in range(first_step, total_steps):
            if step % eval_every == 0:
                self._evaluate()
            loss = self._take_gradient(step, progress)
            # Only after a finite loss is it known that these weights are worth saving.
            if self._keeping.out and step > first_step and step % self._keeping.save_every == 0:
                self._try_to_save(save)
            with uninterrupted():
                self._trainer.update(step)
                self._losses.append(loss)
            if report := progress.report_if_due(self._losses):
                self._keeping.note(report)

        # Nothing has tried the weights of the last update yet.
        if self._data.held_out:
            self._evaluate()
        else:
            first_pack = next(self._data.packs(self._data.batch(total_steps)))
            self._require_finite(self._trainer.loss([first_pack]))

    def lora(self) -> LoRA:
        """The LoRA as it is now. It is an error if any of its values is not finite."""
        pairs = self._trainer.pairs()
        for pair in pairs.values():
            self._require_finite(float(np.abs(pair.a).max()))
            self._require_finite(float(np.abs(pair.b).max()))
        return LoRA("The fine-tuned LoRA", pairs)

    def _take_gradient(self, step: int, progress: _Progress) -> float:
        """Returns the loss."""
        started = time.monotonic()
        packs = list(self._data.packs(self._data.batch(step)))
        loss = self._trainer.loss(packs, step)
        self._require_finite(loss)
        tokens = sum(len(each.ids) for pack in packs for each in pack)
        progress.add(tokens, time.monotonic() - started)
        return loss

    def _evaluate(self) -> None:
        taken = len(self._losses)
        if not self._data.held_out or taken in self._losses.held_out:
            return
        loss = self._trainer.loss(self._data.packs(self._data.held_out))
        self._require_finite(loss)
        self._losses.held_out[taken] = loss
        self._keeping.note(f"Held-out loss after {taken:,} steps: {loss:.4f}")

    def _try_to_save(self, save: Callable[[LoRA], None]) -> None:
        """A save that fails does not end the run, since there may be room by the next one."""
        with uninterrupted():
            try:
                save(self.lora())
            except FileError as error:
                warnings.warn(f"{error}. The run goes on, and tries again at its next save.", stacklevel=1)

    def _require_finite(self, value: float) -> None:
        if math.isfinite(value):
            return
        out = self._keeping.out
        kept = f" {out} keeps the last good checkpoint." if out and (out / checkpoints.FILE).exists() else ""
        raise NumericalError(f"The loss or its gradient is not finite after {len(self._losses)} steps. Lower lr.{kept}")
