"""The command line. Results go to standard output, and everything else to standard error."""

import gc
import io
import os
import sys
import warnings
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from gpuffn.cli import bench, chat, doctor, finetune, perplexity, plan, quantize, run, savings, serve, tune, wgsl
from gpuffn.cli.common import note
from gpuffn.errors import Error
from gpuffn.runtime.adapter_cache import version

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

_NOT_TO_OVERRIDE = {"lora", "draft", "embedding_model", "rerank_model", "eval_data", "system"}


class _Command(TyperCommand):
    """It refuses a second LoRA, model, file or message, which the parser would silently put in the first one's place.

    A later setting, such as a seed, still overrides an earlier one, as scripts expect.
    """

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, given = self.make_parser(ctx).parse_args(list(args))
        for option in given:
            if option.name in _NOT_TO_OVERRIDE and not option.multiple and given.count(option) > 1:
                ctx.fail(f"{max(option.opts, key=len)} takes one value, and was given {given.count(option)} times.")
        return super().parse_args(ctx, args)


def _show_version(is_wanted: bool) -> None:
    if is_wanted:
        print(f"gpuffn {version()}")
        raise typer.Exit


@app.callback()
def _gpuffn(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Language models on any vendor's GPU, through WebGPU."""


for _command in (
    run.run,
    chat.chat,
    serve.serve,
    finetune.finetune,
    plan.plan,
    quantize.quantize,
    perplexity.perplexity,
    savings.savings,
    bench.bench,
    tune.tune,
    doctor.doctor,
    wgsl.wgsl,
):
    app.command(cls=_Command)(_command)


def _use_utf8() -> None:
    """Windows gives pipes and files a code page that lacks most scripts. Its console is Unicode already."""
    for stream in (sys.stdin, sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors=stream.errors)


def main() -> None:
    # A vocabulary is that many objects, none of them garbage; collecting is a tenth of start-up.
    gc.set_threshold(100_000)
    if os.name == "nt" and not os.environ.get("PYTHONIOENCODING"):
        _use_utf8()
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="replace")  # a model may write what the terminal's encoding lacks
    warnings.showwarning = lambda message, *_, **__: note(f"warning: {message}")
    try:
        app(prog_name="gpuffn")
    except Error as error:
        note(f"error: {error}")
        sys.exit(1)
