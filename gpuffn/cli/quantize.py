"""gpuffn quantize"""

import signal
from pathlib import Path
from typing import Annotated

import typer

from gpuffn.cli import common


def quantize(
    model: common.ModelArgument,
    out: Annotated[Path, typer.Argument(help="The GGUF file to write.")],
    dtype: Annotated[str, typer.Option("--type", help="q4_k, q5_0, q6_k, q8_0, f16, bf16 or f32.")] = "q4_k",
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace OUT if it exists.")] = False,
    family: common.FamilyFiles = None,
) -> None:
    """Write a model as a quantized GGUF, which llama.cpp reads too."""
    from gpuffn.export.writer import write_gguf  # the gguf package is slow to import

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the unfinished file is removed
    caveats = write_gguf(model, out, dtype, overwrite)
    common.note(f"Wrote {out}, {common.byte_size(out.stat().st_size)}.")
    for caveat in caveats:
        common.note(caveat)
