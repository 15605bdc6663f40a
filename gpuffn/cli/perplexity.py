"""gpuffn perplexity"""

from pathlib import Path
from typing import Annotated

import typer

from gpuffn.cli import common
from gpuffn.cli.reading import file_text
from gpuffn.llm import perplexity as scoring
from gpuffn.llm.loading import LoadOptions
from gpuffn.llm.prompts import Prompts


def perplexity(
    model: common.ModelArgument,
    file: Annotated[Path, typer.Argument(help="A text in UTF-8.")],
    context: Annotated[int, typer.Option(min=4, help="The tokens in a window. Its second half is scored.")] = 512,
    windows: Annotated[int | None, typer.Option(min=1, help="Score only this many. Default: all.")] = None,
    quantize: common.Quantize = None,
    adapter: common.Adapter = None,
    precision: common.Precision = "fast",
    cache_dtype: common.CacheDtype = "f16",
    lora: common.Lora = None,
    json: common.Json = False,
    gpu_memory: common.GpuMemory = None,
    family: common.FamilyFiles = None,
) -> None:
    """Measure how well a model predicts a text. Lower is better."""
    text, cut = file_text(file), list[list[int]]()

    def cut_the_text(prompts: Prompts) -> None:
        cut[:] = scoring.text_windows(prompts.tokenizer, text, context)[:windows]

    loaded = common.load_model(
        cut_the_text,
        model,
        adapter,
        LoadOptions(quantize, context, precision, cache_dtype, lora=lora, gpu_memory=gpu_memory, vision=False),
    )
    result = scoring.perplexity(loaded, cut, progress=True)
    if json:
        common.print_json(result._asdict())
    else:
        print(f"Perplexity: {result.perplexity:.4f}")
        common.note(f"Scored {result.tokens:,} tokens in {result.windows:,} windows of {context:,}.")
