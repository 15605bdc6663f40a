"""Fine-tuning a loaded model, as `gf.finetune`."""

import os
from collections.abc import Sequence
from pathlib import Path

from gpuffn.errors import ArgumentTypeError, UnsupportedError
from gpuffn.llm.encoder import Encoder
from gpuffn.llm.model import Model
from gpuffn.llm.prompts import Prompts
from gpuffn.training.files import Examples
from gpuffn.training.job import Job
from gpuffn.training.losses import Losses
from gpuffn.training.settings import Keeping, Settings


def finetune(
    model: Model | Encoder,
    examples: Examples,
    *,
    steps: int | None = None,
    epochs: float | None = None,
    rank: int | None = None,
    alpha: float | None = None,
    lr: float = 2e-4,
    batch_size: int = 4,
    optimizer: str = "adamw",
    seed: int = 0,
    targets: Sequence[str] | None = None,
    layers: int | None = None,
    dropout: float = 0.0,
    warmup_steps: int | None = None,
    schedule: str | None = None,
    weight_decay: float = 0.0,
    max_grad_norm: float | None = 1.0,
    shuffle: bool = True,
    holdout: float | None = None,
    eval_examples: Examples | None = None,
    eval_every: int | None = None,
    max_length: int | None = None,
    truncate: bool = False,
    formatted: bool = False,
    pack_tokens: int = 1024,
    out: str | os.PathLike[str] | None = None,
    save_every: int = 50,
    resume: bool = False,
    overwrite: bool = False,
    progress: bool = True,
) -> Losses:
    """Train a LoRA on `model`, which afterwards answers with it. Returns the loss of each step.

    `examples` is a list of dicts, or the path of a file: JSON Lines, a JSON array, CSV, TSV, Parquet or plain text. Each
    has "messages", or "prompt" and "completion", or "text", or is in Alpaca's or ShareGPT's form. A step learns from
    `batch_size` of them. A model that has a LoRA already goes on training that one.

    steps, epochs   How long to train: a number of updates, or of passes over the examples. Give one of them.
    rank, alpha     The LoRA's size and strength: 8 and 16 by default.
    targets         Which projections get one, such as ["q_proj", "v_proj"]. By default those of attention and the MLP.
    layers          Train only this many of the last layers, which makes a step faster.
    optimizer       "adamw", or "rprop", for which `lr` is the first step size.
    warmup_steps    The steps over which the learning rate rises to `lr`: by default 5% of `steps`.
    schedule        How it then falls: "linear" by default, "cosine" or "constant".
    holdout         The share of the examples that only measure the loss. By default 5%, up to 200, of 100 or more.
    eval_examples   Examples for that purpose, in place of `holdout`. The loss is measured every `eval_every` steps.
    max_length      The most tokens in an example. A longer one is an error, unless `truncate` drops its end.
    formatted       Texts, prompts and completions have the model's markup already, so special tokens in them count.
    pack_tokens     The most tokens that run at once. A larger batch takes several packs, whose gradients are added.
    out             A folder for the LoRA and a checkpoint, written every `save_every` steps, at the end and on Ctrl-C.
    resume          Go on from that checkpoint. Without this or `overwrite`, a LoRA in `out` is an error.
    """
    given = locals()
    if isinstance(model, Encoder):
        raise UnsupportedError(f"{model.name} is an encoder, and fine-tuning that is not implemented")
    if not isinstance(model, Model):
        raise ArgumentTypeError(f"model must be one that gf.load gave, got {type(model).__name__}")
    model.decoder  # noqa: B018 (raises if closed)
    settings = Settings(**{name: given[name] for name in Settings.__annotations__})
    keeping = Keeping(
        out=None if out is None else Path(out).expanduser(),
        resume=resume,
        overwrite=overwrite,
        save_every=save_every,
        eval_every=eval_every,
        progress=progress,
    )
    return Job(Prompts(model.plan, model.context), settings, keeping, examples, eval_examples).run(model)
