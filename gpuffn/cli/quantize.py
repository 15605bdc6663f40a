"""gpuffn quantize"""

import signal
from pathlib import Path
from typing import Annotated

import typer

from gpuffn.cli import common


def quantize(
    model: common.ModelArgument,
    out: Annotated[Path, typer.Argument(help="The GGUF file to write.")],
    dtype: Annotated[
        str, typer.Option("--type", help="Q4_K_M (or q4_k), Q5_0, Q6_K, Q8_0, F16, BF16 or F32, in any letter case.")
    ] = "q4_k",
    lora: Annotated[str | None, typer.Option(help="A LoRA to merge in: a PEFT folder or Hub id, or a GGUF.")] = None,
    chat_template: common.ChatTemplateOption = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace OUT if it exists.")] = False,
    family: common.FamilyFiles = None,
) -> None:
    """Write a model as a quantized GGUF, which llama.cpp reads too. A LoRA is merged into it."""
    from gpuffn.export.writer import write_gguf  # the gguf package is slow to import

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the unfinished file is removed
    caveats = write_gguf(model, out, dtype, overwrite, lora=lora, chat_template=chat_template)
    common.note(f"Wrote {out}, {common.byte_size(out.stat().st_size)}.")
    for caveat in caveats:
        common.note(caveat)
