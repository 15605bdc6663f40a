"""A run from its checks to its last step."""

import contextlib
import hashlib
import math
import signal
import threading
import time
import warnings
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gpuffn import checks
from gpuffn.engine.isolation import isolated
from gpuffn.errors import ArgumentError, FileError, NumericalError, UnsupportedError
from gpuffn.io.destinations import require_no_model
from gpuffn.io.hf import peft
from gpuffn.io.lora import LoRA
from gpuffn.llm.model import Model
from gpuffn.llm.prompts import Prompts
from gpuffn.progress import standard_error
from gpuffn.training import checkpoints, output
from gpuffn.training.adapters import starting_pairs
from gpuffn.training.data import Data
from gpuffn.training.files import Examples
from gpuffn.training.losses import Losses
from gpuffn.training.plan import TrainingPlan
from gpuffn.training.settings import Settings
from gpuffn.training.trainer import Trainer

_REPORT_SECONDS = 2.0
# A run may be made longer, and the digest of the examples covers how they are read.
_OUTSIDE_THE_IDENTITY = ("steps", "epochs", "formatted")
STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


class UnsavedError(FileError):
    """The last save failed, and the model has the LoRA."""

    def __str__(self) -> str:
        return f"{self.args[0]}. The model keeps what it learned, so save_lora can write that elsewhere."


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
    numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else []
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
        plan = prompts.plan
        self._keeping = keeping
        if obstacle := plan.decoder.packing_obstacle:
            raise UnsupportedError(
                f"{plan.checkpoint.name} is a {plan.checkpoint.model_type} model, with {obstacle}, and fine-tuning that "
                "is not implemented"
            )
        self._base = plan.checkpoint
        self._save_every = checks.integer("save_every", keeping.save_every)
        if keeping.eval_every is not None:
            checks.integer("eval_every", keeping.eval_every)
        self._pairs = starting_pairs(plan.decoder, plan.lora, settings)
        if keeping.out:
            output.require_unlocked(keeping.out)
        self.data = Data(prompts, settings, examples, eval_examples, keeping.progress)
        self._settings = settings.for_examples(len(self.data.examples))
        self._steps = self._settings.total_steps
        self._eval_every = keeping.eval_every or max(10, self._steps // 10)
        self._identity = self._own_identity(prompts)
        self._checked_folder()
        self.plan = TrainingPlan.of(plan, self._pairs, self._settings, self.data.most_tokens)
        self.losses = Losses()

    def _own_identity(self, prompts: Prompts) -> dict[str, Any]:
        """What a checkpoint records of its run. A new key needs a migration in `checkpoints`."""
        plan = prompts.plan
        base = sorted((name, plan.checkpoint.tensors[name].shape, each.name) for name, each in plan.targets.items())
        shapes = sorted((name, pair.a.shape, pair.scale) for name, pair in self._pairs.items())
        settings = {name: value for name, value in asdict(self._settings).items() if name not in _OUTSIDE_THE_IDENTITY}
        return settings | {
            "examples": self.data.rows_digest,
            "chat template": hashlib.sha256(ascii(prompts.tokenizer.chat_template).encode()).hexdigest(),
            "tokens": self.data.tokens_digest,
            "shapes or dtypes": hashlib.sha256(repr([base, shapes]).encode()).hexdigest(),
        }

    def _checked_folder(self) -> dict[str, Any] | None:
        """Returns the facts of the checkpoint to go on from."""
        if not (out := self._keeping.out):
            if self._keeping.resume:
                raise ArgumentError("resume needs out, the folder with the checkpoint")
            return None
        require_no_model(out)
        peft.require_no_stray_template(out, self._base)
        if self._keeping.resume and (facts := checkpoints.read_facts(out, self._identity)):
            taken = len(facts["losses"])
            if taken > self._steps:
                raise ArgumentError(f"steps must be at least the {taken} taken already, and this run has {self._steps}")
            return facts
        output.require_room_for_a_new_run(out, self._keeping.resume, self._keeping.overwrite)
        return None

    def _note(self, text: str) -> None:
        if self._keeping.progress:
            print(text, file=standard_error(), flush=True)

    def describe(self) -> str:
        count = len(self.data.examples)
        passes = self._steps * self._settings.batch_size / count
        values = sum(pair.a.size + pair.b.size for pair in self._pairs.values())
        return (
            f"{values:,} values to train on {count:,} examples, with {len(self.data.held_out):,} more held out. "
            f"{self._steps:,} steps are {passes:.3g} passes over them.\n{self.plan}."
        )

    def run(self, model: Model) -> Losses:
        out = self._keeping.out
        with output.locked(out) if out else contextlib.nullcontext():
            return isolated(lambda: self._run(model))

    def _run(self, model: Model) -> Losses:
        self._identity["base weights"] = model.fingerprint  # known only once they are loaded
        earlier = self._checked_folder()
        self._note(self.describe())
        model.drop_cache()
        with self.plan.fitting(model.device, is_loaded=True):
            trainer = Trainer(model.decoder, self._pairs, self._settings, self.data.most_tokens, self.plan.scratch)
            self._resume(trainer, earlier)
            try:
                self._train(model, trainer)
            except KeyboardInterrupt:
                if self.losses:
                    self._note(f"Stopped after step {len(self.losses):,}.")
                    self._finish(model, trainer)
                    if self._keeping.out:
                        self._note(f"It is saved in {self._keeping.out}.")
                raise
        self._finish(model, trainer)
        return self.losses

    def _resume(self, trainer: Trainer, facts: dict[str, Any] | None) -> None:
        out = self._keeping.out
        if out and facts:
            if notice := checkpoints.change_of_tokens(out, facts, self._identity):
                warnings.warn(notice, stacklevel=1)
            self.losses = checkpoints.restore(out, facts, trainer)
            self._note(f"Resuming after step {len(self.losses):,}.")
        elif self._keeping.resume:
            self._note(f"{out} has no checkpoint, so the run starts from the beginning.")

    def _require_finite(self, value: float) -> float:
        if not math.isfinite(value):
            out = self._keeping.out
            kept = f" {out} keeps the last good checkpoint." if out and (out / checkpoints.FILE).exists() else ""
            raise NumericalError(
                f"The loss or its gradient is not finite after {len(self.losses)} steps. Lower lr.{kept}"
            )
        return value

    def _lora(self, trainer: Trainer) -> LoRA:
        lora = LoRA("The fine-tuned LoRA", trainer.pairs())
        self._require_finite(sum(float(np.abs(each).max()) for pair in lora.pairs.values() for each in pair[:2]))
        return lora

    def _write(self, model: Model, trainer: Trainer, lora: LoRA) -> None:
        if not (out := self._keeping.out):
            return
        try:
            checkpoints.save(out, self._identity, trainer, self.losses)
        finally:
            # The LoRA is a third of the checkpoint's size, so it may fit where that did not.
            peft.write_peft(out, lora, model.plan.checkpoint)

    def _save_on_the_way(self, model: Model, trainer: Trainer) -> None:
        """A save that fails does not end the run, since there may be room by the next one."""
        with _uninterrupted():
            try:
                self._write(model, trainer, self._lora(trainer))
            except FileError as error:
                warnings.warn(f"{error}. The run goes on, and tries again at its next save.", stacklevel=1)

    def _finish(self, model: Model, trainer: Trainer) -> None:
        with _uninterrupted():
            lora = self._lora(trainer)
            model.set_lora(lora)
            try:
                self._write(model, trainer, lora)
            except FileError as error:
                raise UnsavedError(error) from error

    def _evaluate(self, trainer: Trainer) -> None:
        if self.data.held_out and (done := len(self.losses)) not in self.losses.held_out:
            self.losses.held_out[done] = loss = self._require_finite(trainer.loss(self.data.packs(self.data.held_out)))
            self._note(f"Held-out loss after {done:,} steps: {loss:.4f}")

    def _train(self, model: Model, trainer: Trainer) -> None:
        steps = self._steps
        first = len(self.losses)
        started, reported, tokens, seconds = time.monotonic(), first, 0, 0.0
        for step in range(first, steps):
            if step % self._eval_every == 0:
                self._evaluate(trainer)
            begun, packs = time.monotonic(), list(self.data.packs(self.data.batch(step)))
            loss = self._require_finite(trainer.loss(packs, step))
            tokens += sum(len(each.ids) for pack in packs for each in pack)
            seconds += time.monotonic() - begun
            if self._keeping.out and step > first and step % self._save_every == 0:
                self._save_on_the_way(model, trainer)  # only now is it known that these weights are good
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
