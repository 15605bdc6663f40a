"""gpuffn finetune"""

import contextlib
import signal
import tempfile
from pathlib import Path
from typing import Annotated, Any

import typer

from gpuffn.cli import common
from gpuffn.errors import FileError
from gpuffn.io.atomic import made_folder
from gpuffn.llm.loading import LoadOptions
from gpuffn.llm.model import Model
from gpuffn.llm.prompts import Prompts
from gpuffn.progress import standard_error
from gpuffn.training.job import Job, UnsavedError
from gpuffn.training.preview import preview
from gpuffn.training.settings import Keeping, Settings
from gpuffn.training.signals import STOP_SIGNALS


def _rescue(model: Model) -> str:
    """The model ends with this process, so its LoRA goes to the temporary folder, which may be on another disk."""
    try:
        folder = tempfile.mkdtemp(prefix="gpuffn-lora-")
        model.save_lora(folder)
    except (OSError, FileError):
        return "Make room, and pass --resume to go on from the last checkpoint."
    return f"The LoRA is in {folder} instead."


def _train(job: Job, model: Model, plot: Path | None) -> None:
    for number in STOP_SIGNALS:
        # These signals save the run as Ctrl-C does. One that is ignored, as under nohup, stays so.
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
    try:
        job.run(model)
    except UnsavedError as error:
        raise FileError(f"{error.__cause__}. {_rescue(model)}") from error
    finally:
        if plot:
            job.losses.plot(plot)


def finetune(
    model: common.ModelArgument,
    data: Annotated[Path, typer.Argument(help="Examples: JSON Lines, a JSON array, CSV, TSV, Parquet or plain text.")],
    out: Annotated[Path, typer.Option(help="The folder for the LoRA and its checkpoint.")],
    steps: Annotated[int | None, typer.Option(help="How often the LoRA is updated.")] = None,
    epochs: Annotated[float | None, typer.Option(help="Passes over the examples, in place of --steps.")] = None,
    lr: Annotated[float, typer.Option(help="The learning rate, or Rprop's first step size.")] = 2e-4,
    batch_size: Annotated[int, typer.Option(help="Examples in a step.")] = 4,
    rank: Annotated[int | None, typer.Option(help="The LoRA's size. Default: 8.")] = None,
    alpha: Annotated[float | None, typer.Option(help="The LoRA's strength. Default: 16.")] = None,
    targets: Annotated[str | None, typer.Option(help="Such as q_proj,v_proj. Default: attention and the MLP.")] = None,
    layers: Annotated[int | None, typer.Option(help="Train only this many of the last layers. Default: all.")] = None,
    optimizer: Annotated[str, typer.Option(help="adamw or rprop.")] = "adamw",
    seed: Annotated[int, typer.Option(help="One seed gives one result.")] = 0,
    dropout: Annotated[float, typer.Option(help="On the LoRA's input.")] = 0.0,
    warmup_steps: Annotated[int | None, typer.Option(help="Default: 5% of the steps.")] = None,
    schedule: Annotated[str | None, typer.Option(help="linear, cosine or constant. Default: linear.")] = None,
    weight_decay: Annotated[float, typer.Option(help="AdamW's.")] = 0.0,
    max_grad_norm: Annotated[float, typer.Option(help="A larger gradient is scaled down. 0 turns that off.")] = 1.0,
    shuffle: Annotated[bool, typer.Option(help="Take the examples in a new order on each pass.")] = True,
    holdout: Annotated[float | None, typer.Option(help="The share that only measures the loss. Default: 0.05.")] = None,
    eval_data: Annotated[
        Path | None, typer.Option(help="Examples for the held-out loss, in place of --holdout.")
    ] = None,
    eval_every: Annotated[int | None, typer.Option(help="Steps between held-out losses. Default: a tenth.")] = None,
    max_length: Annotated[int | None, typer.Option(help="The most tokens in an example. Default: the context.")] = None,
    truncate: Annotated[bool, typer.Option("--truncate", help="Drop the end of a longer example.")] = False,
    formatted: Annotated[
        bool, typer.Option("--formatted", help="The texts have the model's markup already, with its special tokens.")
    ] = False,
    pack_tokens: Annotated[int, typer.Option(help="The most tokens at once. Fewer need less memory.")] = 1024,
    save_every: Annotated[int, typer.Option(help="Steps between checkpoints.")] = 50,
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on from the checkpoint in --out, if it has one.")
    ] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace a LoRA in --out.")] = False,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="Draw the losses into this image.")] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check the data, show an example and the memory needed, and stop.")
    ] = False,
    quantize: common.Quantize = None,
    context: common.Context = None,
    adapter: common.Adapter = None,
    precision: common.Precision = "fast",
    lora: common.Lora = None,
    chat_template: common.ChatTemplateOption = None,
    gpu_memory: common.GpuMemory = None,
    family: common.FamilyFiles = None,
) -> None:
    """Teach a model from examples, by training a LoRA."""
    given: dict[str, Any] = locals() | {
        "targets": targets.replace(",", " ").split() if targets else None,
        "max_grad_norm": max_grad_norm or None,
    }
    settings = Settings(**{name: given[name] for name in Settings.__annotations__})
    keeping = Keeping(out, resume, overwrite, save_every, eval_every)
    jobs: list[Job] = []

    def check(prompts: Prompts) -> None:
        jobs.append(job := Job(prompts, settings, keeping, data, eval_data))
        if dry_run:
            print(common.printable(preview(job.data.examples[0], prompts.tokenizer)), end="\n\n")
            print(job.describe())
            raise typer.Exit
        if plot:  # a fault in that must not show only at the end
            made_folder(plot.parent)
            job.losses.plot(plot)

    options = LoadOptions(
        quantize, context, precision, lora=lora, chat_template=chat_template, gpu_memory=gpu_memory, vision=False
    )
    with contextlib.redirect_stderr(standard_error()):
        loaded = common.load_model(check, model, adapter, options)
        _train(jobs[-1], loaded, plot)
        common.note(f"Wrote {out}. Use it with --lora.")
