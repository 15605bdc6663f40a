"""A run from its checks to its last step."""

import contextlib
import hashlib
import math
import signal
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gpuffn import checks
from gpuffn.engine.isolation import isolated
from gpuffn.engine.model import Model
from gpuffn.engine.prompts import Prompts
from gpuffn.errors import ArgumentError, NumericalError, UnsupportedError
from gpuffn.io import peft
from gpuffn.io.atomic import made_folder
from gpuffn.io.lora import LoRA
from gpuffn.training import checkpoints
from gpuffn.training.adapters import starting_pairs
from gpuffn.training.data import Data
from gpuffn.training.files import Examples
from gpuffn.training.losses import Losses
from gpuffn.training.plan import TrainingPlan
from gpuffn.training.settings import Settings
from gpuffn.training.trainer import Trainer

_REPORT_SECONDS = 2.0


class Keeping(NamedTuple):
    """What a run does beside training. None of it changes the weights."""

    out: Path | None = None
    resume: bool = False
    overwrite: bool = False
    save_every: int = 50
    eval_every: int | None = None
    progress: bool = True


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """Ctrl-C waits for the end of the block, so that the weights, the optimizer and the count of steps agree."""
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    arrived = list[int]()
    handlers = {
        number: signal.signal(number, lambda got, _: arrived.append(got))
        for number in numbers
        if callable(signal.getsignal(number))
    }
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    if arrived:
        signal.raise_signal(arrived[0])


class Job:
    """Making one checks all that can be checked, and needs no weights."""

    def __init__(
        self, prompts: Prompts, settings: Settings, keeping: Keeping, examples: Examples, eval_examples: Examples | None
    ) -> None:
        plan, self._settings, self._keeping = prompts.plan, settings, keeping
        if obstacle := plan.decoder.packing_obstacle:
            raise UnsupportedError(
                f"{plan.checkpoint.name} is a {plan.checkpoint.model_type} model, with {obstacle}, and fine-tuning that "
                "is not implemented"
            )
        self._save_every = checks.integer("save_every", keeping.save_every)
        usual = max(10, settings.steps // 10)
        self._eval_every = usual if keeping.eval_every is None else checks.integer("eval_every", keeping.eval_every)
        self._pairs = starting_pairs(plan.decoder, plan.lora, settings)
        self.data = Data(prompts, settings, examples, eval_examples, keeping.progress)
        base = sorted((name, plan.checkpoint.tensors[name].shape, each.name) for name, each in plan.targets.items())
        shapes = sorted((name, pair.a.shape, pair.scale) for name, pair in self._pairs.items())
        self._identity = {name: value for name, value in asdict(settings).items() if name != "steps"}
        self._identity |= {
            "examples": self.data.digest,
            "shapes or dtypes": hashlib.sha256(repr([base, shapes]).encode()).hexdigest(),
        }
        self._checked_folder()
        self.plan = TrainingPlan.of(plan, self._pairs, settings, self.data.most_tokens)
        self.losses = Losses()

    def _checked_folder(self) -> dict[str, object] | None:
        """Returns the facts of the checkpoint to go on from."""
        if not (out := self._keeping.out):
            if self._keeping.resume:
                raise ArgumentError("resume needs out, the folder with the checkpoint")
            return None
        if self._keeping.resume and (facts := checkpoints.read_facts(out, self._identity)):
            if len(facts["losses"]) > self._settings.steps:
                raise ArgumentError(
                    f"steps must be at least the {len(facts['losses'])} taken already, got {self._settings.steps}"
                )
            return facts
        if (out / "config.json").exists():
            raise ArgumentError(f"{out} holds a model, which a LoRA beside it would change. Name another folder.")
        if not self._keeping.overwrite and any((out / name).exists() for name in (peft.WEIGHTS, checkpoints.FILE)):
            raise ArgumentError(f"{out} has a LoRA already. Name another folder, or ask to resume or to overwrite.")
        return None

    def _note(self, text: str) -> None:
        if self._keeping.progress:
            print(text, file=sys.stderr, flush=True)

    def describe(self) -> str:
        count, settings = len(self.data.examples), self._settings
        values = sum(pair.a.size + pair.b.size for pair in self._pairs.values())
        return (
            f"{values:,} values to train on {count:,} examples, with {len(self.data.held_out):,} more held out. "
            f"{settings.steps:,} steps are {settings.steps * settings.batch_size / count:.3g} passes over them.\n{self.plan}."
        )

    def run(self, model: Model) -> Losses:
        return isolated(lambda: self._run(model))

    def _run(self, model: Model) -> Losses:
        self._identity["base weights"] = model.fingerprint  # known only once they are loaded
        earlier = self._checked_folder()
        self._note(self.describe())
        if out := self._keeping.out:
            made_folder(out)  # a fault there must not show only after hours
        model.drop_cache()
        with self.plan.fitting(model.device, is_loaded=True):
            trainer = Trainer(model.decoder, self._pairs, self._settings, self.data.most_tokens, self.plan.scratch)
            if out and earlier:
                self.losses = checkpoints.restore(out, earlier, trainer)
                self._note(f"Resuming after step {len(self.losses):,}.")
            try:
                self._train(model, trainer)
            except KeyboardInterrupt:
                if self.losses:
                    model.set_lora(self._save(model, trainer))
                    self._note(f"Stopped after step {len(self.losses):,}." + f" It is saved in {out}." * bool(out))
                raise
        model.set_lora(self._save(model, trainer))
        return self.losses

    def _require_finite(self, value: float) -> float:
        if not math.isfinite(value):
            out = self._keeping.out
            kept = f" {out} keeps the last good checkpoint." if out and (out / checkpoints.FILE).exists() else ""
            raise NumericalError(
                f"The loss or its gradient is not finite after {len(self.losses)} steps. Lower lr.{kept}"
            )
        return value

    def _save(self, model: Model, trainer: Trainer) -> LoRA:
        with _uninterrupted():
            lora = LoRA("The fine-tuned LoRA", trainer.pairs())
            self._require_finite(sum(float(np.abs(each).max()) for pair in lora.pairs.values() for each in pair[:2]))
            if out := self._keeping.out:
                checkpoints.save(out, self._identity, trainer, self.losses)
                peft.write_peft(out, lora, model.plan.checkpoint)
        return lora

    def _evaluate(self, trainer: Trainer) -> None:
        if self.data.held_out and (done := len(self.losses)) not in self.losses.held_out:
            self.losses.held_out[done] = loss = self._require_finite(trainer.loss(self.data.packs(self.data.held_out)))
            self._note(f"Held-out loss after {done:,} steps: {loss:.4f}")

    def _train(self, model: Model, trainer: Trainer) -> None:
        steps, first = self._settings.steps, len(self.losses)
        started, reported, tokens, seconds = time.monotonic(), first, 0, 0.0
        for step in range(first, steps):
            if step % self._eval_every == 0:
                self._evaluate(trainer)
            begun, packs = time.monotonic(), list(self.data.packs(self.data.batch(step)))
            loss = self._require_finite(trainer.loss(packs, step))
            tokens += sum(len(each.ids) for pack in packs for each in pack)
            seconds += time.monotonic() - begun
            if self._keeping.out and step > first and step % self._save_every == 0:
                self._save(model, trainer)  # only now is it known that these weights are good
            with _uninterrupted():
                trainer.update(step)
                self.losses.append(loss)
            if seconds >= _REPORT_SECONDS or step + 1 == steps:
                left = (time.monotonic() - started) / (step + 1 - first) * (steps - step - 1)
                mean = math.fsum(self.losses[reported:]) / (step + 1 - reported)
                speed = f"{tokens / seconds:,.0f} tokens/s, {left / 60:,.1f} min left"
                self._note(f"Step {step + 1:,} of {steps:,}: loss {mean:.4f}, {speed}")
                reported, tokens, seconds = step + 1, 0, 0.0
        self._evaluate(trainer)
        if not self.data.held_out:  # the last update has not been tried yet
            self._require_finite(trainer.loss([next(self.data.packs(self.data.batch(steps)))]))
