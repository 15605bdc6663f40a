"""gpuffn wgsl"""

from typing import Annotated

import typer

from gpuffn import checks
from gpuffn.cli import common
from gpuffn.llm.loading import LoadOptions


def wgsl(
    model: common.ModelArgument,
    label: Annotated[str | None, typer.Argument(help="A label of the profile. With none, they are listed.")] = None,
    tokens: Annotated[int, typer.Option(help="1 for a decode step, or the length of a step of prefill.")] = 1,
    quantize: common.Quantize = None,
    context: common.Context = None,
    adapter: common.Adapter = None,
    precision: common.Precision = "fast",
    cache_dtype: common.CacheDtype = "f16",
    lora: common.Lora = None,
    gpu_memory: common.GpuMemory = None,
    family: common.FamilyFiles = None,
) -> None:
    """Print the WGSL that a model runs on this adapter."""
    loading = LoadOptions(quantize, context, precision, cache_dtype, lora=lora, gpu_memory=gpu_memory, vision=False)
    loaded = common.load_model(lambda _: checks.integer("--tokens", tokens), model, adapter, loading)
    shaders = loaded.shaders(tokens)
    if label is None:
        rows = [[each.label, each.kernel, str(len(each.wgsl.splitlines()))] for each in shaders]
        common.print_table(["label", "kernel", "lines"], rows)
        return
    checks.choice("LABEL", label, dict.fromkeys(each.label for each in shaders))
    print("\n".join(str(each) for each in shaders if each.label == label))
