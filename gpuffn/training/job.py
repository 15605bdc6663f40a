"""Setting up a run: its checks, its folder, its memory, and what it leaves when it ends."""

import contextlib
import hashlib
import warnings
from dataclasses import asdict
from typing import Any

from gpuffn import checks
from gpuffn.engine.isolation import isolated
from gpuffn.errors import ArgumentError, FileError, UnsupportedError
from gpuffn.io.destinations import require_no_model
from gpuffn.io.hf import peft
from gpuffn.io.lora import LoRA
from gpuffn.llm.model import Model
from gpuffn.llm.prompts import Prompts
from gpuffn.training import checkpoints, output
from gpuffn.training.adapters import starting_pairs
from gpuffn.training.data import Data
from gpuffn.training.files import Examples
from gpuffn.training.loop import TrainingLoop
from gpuffn.training.losses import Losses
from gpuffn.training.plan import TrainingPlan
from gpuffn.training.settings import Keeping, Settings
from gpuffn.training.signals import uninterrupted
from gpuffn.training.trainer import Trainer

# A run may be made longer, and the digest of the examples covers how they are read.
_OUTSIDE_THE_IDENTITY = ("steps", "epochs", "formatted")


class UnsavedError(FileError):
    """The last save failed, and the model has the LoRA."""

    def __str__(self) -> str:
        return f"{self.args[0]}. The model keeps what it learned, so save_lora can write that elsewhere."


class Job:
    """A run. Its constructor checks all that can be checked without the weights."""

    def __init__(
        self, prompts: Prompts, settings: Settings, keeping: Keeping, examples: Examples, eval_examples: Examples | None
    ) -> None:
        plan = prompts.plan
        self._keeping = keeping
        if plan.decoder.is_recurrent:
            raise UnsupportedError(
                f"{plan.checkpoint.name} is a {plan.checkpoint.model_type} model, with recurrent layers, and fine-tuning "
                "that is not implemented"
            )
        if plan.moved:
            raise UnsupportedError(
                f"{plan.checkpoint.name} has weights in host memory, and fine-tuning needs them all on the GPU. "
                "Quantize it, use a shorter context, or raise gpu_memory."
            )
        self._base = plan.checkpoint
        checks.integer("save_every", keeping.save_every)
        if keeping.eval_every is not None:
            checks.integer("eval_every", keeping.eval_every)
        self._pairs = starting_pairs(plan.decoder, plan.lora, settings)
        if keeping.out:
            output.require_unlocked(keeping.out)
        self.data = Data(prompts, settings, examples, eval_examples, keeping.progress)
        self._settings = settings.for_examples(len(self.data.examples))
        self._steps = self._settings.total_steps
        self._identity = self._own_identity(prompts)
        self._checked_folder()
        self.plan = TrainingPlan.of(plan, self._pairs, self._settings, self.data.most_tokens)
        plan.require_room_for(LoRA("trained", self._pairs), prompts.context)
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
        out = self._keeping.out
        if not out:
            if self._keeping.resume:
                raise ArgumentError("resume needs out, the folder with the checkpoint")
            return None
        require_no_model(out)
        peft.require_no_stray_template(out, self._base)
        facts = checkpoints.read_facts(out, self._identity) if self._keeping.resume else None
        if facts:
            taken = len(facts["losses"])
            if taken > self._steps:
                raise ArgumentError(f"steps must be at least the {taken} taken already, and this run has {self._steps}")
            return facts
        output.require_room_for_a_new_run(out, self._keeping.resume, self._keeping.overwrite)
        return None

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
        self._identity["base weights"] = model.fingerprint  # It is known only once they are loaded.
        earlier = self._checked_folder()
        self._keeping.note(self.describe())
        model.drop_cache()
        with self.plan.fitting(model.device, is_loaded=True):
            trainer = Trainer(model.decoder, self._pairs, self._settings, self.data.most_tokens, self.plan.scratch)
            self._resume(trainer, earlier)
            loop = TrainingLoop(trainer, self.data, self._keeping, self.losses)
            try:
                loop.run(self._steps, save=lambda lora: self._write(model, trainer, lora))
            except KeyboardInterrupt:
                if self.losses:
                    self._keeping.note(f"Stopped after step {len(self.losses):,}.")
                    self._finish(model, trainer, loop)
                    if self._keeping.out:
                        self._keeping.note(f"It is saved in {self._keeping.out}.")
                raise
        self._finish(model, trainer, loop)
        return self.losses

    def _resume(self, trainer: Trainer, facts: dict[str, Any] | None) -> None:
        out = self._keeping.out
        if out and facts:
            if notice := checkpoints.change_of_tokens(out, facts, self._identity):
                warnings.warn(notice, stacklevel=1)
            self.losses = checkpoints.restore(out, facts, trainer)
            self._keeping.note(f"Resuming after step {len(self.losses):,}.")
        elif self._keeping.resume:
            self._keeping.note(f"{out} has no checkpoint, so the run starts from the beginning.")

    def _write(self, model: Model, trainer: Trainer, lora: LoRA) -> None:
        out = self._keeping.out
        if not out:
            return
        try:
            checkpoints.save(out, self._identity, trainer, self.losses)
        finally:
            # The LoRA is a third of the checkpoint's size, so it may fit where that did not.
            peft.write_peft(out, lora, model.plan.checkpoint)

    def _finish(self, model: Model, trainer: Trainer, loop: TrainingLoop) -> None:
        with uninterrupted():
            lora = loop.lora()
            model.set_lora(lora)
            try:
                self._write(model, trainer, lora)
            except FileError as error:
                raise UnsavedError(error) from error
