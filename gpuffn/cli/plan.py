"""gpuffn plan"""

from dataclasses import asdict
from typing import Annotated, Any

import typer

from gpuffn import checks
from gpuffn.cli import common
from gpuffn.errors import ArgumentError, OutOfMemoryError
from gpuffn.llm.loading import make_plan
from gpuffn.llm.plan import BasePlan, MemoryEstimate
from gpuffn.models.registry import open_checkpoint


def _report(estimate: MemoryEstimate) -> dict[str, Any]:
    return asdict(estimate) | {"total": estimate.total}


def _print_estimate(estimate: MemoryEstimate, title: str = "With") -> None:
    sizes = {"weights": estimate.weights, "cache": estimate.kv_cache, "scratch": estimate.scratch}
    if estimate.host:
        sizes["total on the GPU"] = estimate.total
        sizes["weights in host memory"] = estimate.host
        sizes["over the bus for each token"] = estimate.bus_per_token
    else:
        sizes["total"] = estimate.total
    several = f", for {estimate.sequences:,} sequences" * (estimate.sequences > 1)
    rows = [[label, common.byte_size(size)] for label, size in sizes.items()]
    common.print_table([f"{title} a context of {estimate.context:,}{several}", ""], rows)


def _split(planned: BasePlan, limit: int, context: int | None, sequences: int) -> MemoryEstimate | None:
    try:
        return planned.estimate(planned.keep_within(limit, context, sequences), sequences)
    except OutOfMemoryError:
        return None


def _show_budget(planned: BasePlan, budget: str, limit: int, context: int | None, sequences: int, json: bool) -> None:
    whole = planned.estimate(context, sequences)
    longest = planned.longest_context(limit, sequences)
    split = _split(planned, limit, context, sequences)
    if json:
        fits = {"budget": limit, "longest_context": longest, "split": _report(split) if split else None}
        common.print_json(_report(whole) | fits)
    else:
        _print_estimate(whole)
        if longest:
            own = ", which is the model's own limit" if longest == planned.max_positions else ""
            print(f"\nThe longest context in {budget} is {longest:,} tokens{own}, with all the weights on the GPU.")
        if split and split.host:
            print()
            _print_estimate(split, f"Split to fit {budget}, with")
        elif not longest:
            print(f"\nIt does not fit in {budget}.")
    if not (longest or split):
        raise typer.Exit(1)


def plan(
    model: common.ModelArgument,
    context: common.Context = None,
    quantize: common.Quantize = None,
    cache_dtype: common.CacheDtype = "f16",
    lora: common.Lora = None,
    gpu_memory: common.GpuMemory = None,
    sequences: Annotated[int, typer.Option(min=1, help="How many fill the context at once.")] = 1,
    budget: Annotated[
        str | None, typer.Option(help="Find the longest context that fits this, such as 8GB, and what must move.")
    ] = None,
    json: common.Json = False,
    vision: common.Vision = None,
    no_vision: common.NoVision = False,
    family: common.FamilyFiles = None,
) -> None:
    """Show the device memory that a model needs, from its headers alone."""
    if budget is not None and gpu_memory is not None:
        raise ArgumentError("Give --budget or --gpu-memory, not both")
    size = gpu_memory if budget is None else budget
    limit = None if size is None else checks.byte_count("--gpu-memory" if budget is None else "--budget", size)
    planned = make_plan(
        open_checkpoint(model, lora, vision=common.vision_of(vision, no_vision)), quantize, cache_dtype=cache_dtype
    )
    if limit is not None:
        if budget is not None:
            _show_budget(planned, budget, limit, context, sequences, json)
            return
        context = planned.keep_within(limit, context, sequences)
    estimate = planned.estimate(context, sequences)
    if json:
        common.print_json(_report(estimate))
    else:
        _print_estimate(estimate)
