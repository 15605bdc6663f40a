"""Options and output that commands share."""

import json
import re
import runpy
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Annotated

import typer
from rich import filesize

from gpuffn.engine.completion import Completion
from gpuffn.errors import ArgumentError
from gpuffn.io.checkpoint import Checkpoint
from gpuffn.llm.loading import LoadOptions, load_for
from gpuffn.llm.model import Model
from gpuffn.llm.prompts import Prompts
from gpuffn.llm.stream import Stream
from gpuffn.runtime.device import Device, default_device
from gpuffn.text.templates import start_template_worker


def _run_family_files(paths: list[Path] | None) -> None:
    for path in paths or ():
        runpy.run_path(str(path))


FamilyFiles = Annotated[
    list[Path] | None,
    typer.Option(
        exists=True,
        dir_okay=False,
        callback=_run_family_files,
        help="Run a Python file that registers a family of models.",
    ),
]
ModelArgument = Annotated[
    str, typer.Argument(help="A GGUF file, a Hugging Face folder, a Hub id or URL, or ID:Q4_K_M.")
]
Adapter = Annotated[str | None, typer.Option(help="An adapter's index or part of its name. Default: the best.")]
Quantize = Annotated[str | None, typer.Option(help="Convert the weights to this dtype, such as q4_k or q8_0.")]
Precision = Annotated[
    str, typer.Option(help="fast, which lets a GPU round a prompt's activations to f16 or to 8 bits, or exact.")
]
Context = Annotated[int | None, typer.Option(help="The most tokens in a sequence. Default: up to 32,768.")]
CacheDtype = Annotated[str, typer.Option(help="f16, or q8_0, which nearly halves the cache.")]
Draft = Annotated[str | None, typer.Option(help="Speed up decoding with a smaller model, or with the word prompt.")]
Lora = Annotated[str | None, typer.Option(help="A LoRA to apply: a PEFT folder or Hub id, or a GGUF.")]
ChatTemplateOption = Annotated[
    str | None, typer.Option(help="A chat template to use in place of the model's own: a name, a file or its text.")
]
GpuMemory = Annotated[
    str | None, typer.Option(help="The most of the GPU's memory to use, such as 8GB. Other weights stay in the host's.")
]
Vision = Annotated[str | None, typer.Option(help="A GGUF's mmproj file. Default: the one beside it.")]
NoVision = Annotated[bool, typer.Option("--no-vision", help="Leave out the vision tower, to save its memory.")]
MaxTokens = Annotated[
    int | None, typer.Option(help="The most tokens in an answer. Default: until the context is full.")
]
Temperature = Annotated[float | None, typer.Option(help="0 is greedy. Default: the model's own.")]
TopK = Annotated[int | None, typer.Option(help="Draw from this many tokens; 0 for all.")]
TopP = Annotated[float | None, typer.Option(help="Draw from the likeliest tokens with this much probability.")]
MinP = Annotated[float | None, typer.Option(help="Leave out tokens under this share of the likeliest's probability.")]
Penalty = Annotated[float | None, typer.Option(help="Above 1, discourage tokens that have occurred.")]
Seed = Annotated[int | None, typer.Option(help="One seed gives one text.")]
System = Annotated[str | None, typer.Option(help="A system message.")]
Thinking = Annotated[bool | None, typer.Option("--thinking/--no-thinking", help="The template's enable_thinking.")]
Json = Annotated[bool, typer.Option("--json", help="Write the report as JSON.")]

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def vision_of(file: str | None, no_vision: bool) -> bool | str:
    """The two flags, as `load` takes them."""
    if file is not None and no_vision:
        raise ArgumentError("Give --vision or --no-vision, not both")
    return not no_vision if file is None else file


def printable(text: str) -> str:
    """Text from a model or a file must not drive the terminal."""
    return _CONTROLS.sub(lambda match: repr(match[0])[1:-1], text)


def note(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def report_writer(json: bool) -> Callable[[str], None]:
    """For the lines of a slow report as they come. With --json they are only progress, so they go to standard error."""
    return note if json else lambda line: print(line, flush=True)


def write_text(text: str) -> None:
    print(printable(text) if sys.stdout.isatty() else text, end="", flush=True)


def write_reply(stream: Stream) -> None:
    """The reasoning goes to standard error, dimmed, so that a pipe gets the answer alone."""
    is_thinking = False
    for kind, text in stream.pieces():
        if kind == "reasoning":
            typer.secho(printable(text), dim=True, nl=False, err=True)
        else:
            typer.echo("\n\n" * is_thinking, nl=False, err=True)
            write_text(text)
        is_thinking = kind == "reasoning"
    write_text("\n")


def _announce(device: Device) -> Device:
    note(f"Adapter: {device.info.name}")
    if device.info.is_software:
        note("This is a software adapter: the shaders run on the CPU, far more slowly than on a GPU.")
    return device


def open_device(adapter: str | None) -> Device:
    return _announce(default_device() if adapter is None else Device(adapter))


def load_model(
    check: Callable[[Prompts], object], source: str | Checkpoint, adapter: str | None, options: LoadOptions
) -> Model:
    start_template_worker()  # it gets ready meanwhile
    device = open_device(adapter)
    # With no device, an adapter that fails its checks gives way to the next.
    model = load_for(check, source, options, None if adapter is None else device, True)
    if model.device is not device:
        _announce(model.device)
    return model


def note_speed(completion: Completion, context: int) -> None:
    stats = completion.stats
    fresh = stats.prompt_tokens - stats.cached_tokens
    parts = [
        f"Prefill: {fresh} tokens"
        + (f", {fresh / stats.prefill_seconds:.1f} tokens/s" if stats.prefill_seconds else "")
    ]
    rate = f", {stats.decode_steps / stats.decode_seconds:.1f} tokens/s" if stats.decode_seconds else ""
    parts.append(f"Decode: {len(completion.tokens)} tokens{rate}")
    if stats.drafted_tokens:
        parts.append(f"Drafts: {stats.accepted_tokens} of {stats.drafted_tokens} accepted")
    if completion.finish_reason == "length":
        is_full = stats.prompt_tokens + len(completion.tokens) >= context
        parts.append(
            f"Stopped at the end of the context, {context} tokens: raise --context"
            if is_full
            else "Stopped at --max-tokens"
        )
    note(". ".join(parts) + ".")


def print_table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """The first column is set to the left, and the others, which hold numbers, to the right."""
    cells = [list(columns), *map(list, rows)]
    widths = [max(len(row[index]) for row in cells) for index in range(len(columns))]
    for first, *rest in cells:
        print("  ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]).rstrip())


def print_json(report: object) -> None:
    print(json.dumps(report, indent=2))


def byte_size(count: float) -> str:
    return filesize.decimal(round(count))
