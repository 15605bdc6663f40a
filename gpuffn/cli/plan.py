"""gpuffn plan"""

from dataclasses import asdict
from typing import Annotated

import typer

from gpuffn.cli import common
from gpuffn.llm.loading import make_plan
from gpuffn.models.registry import open_checkpoint


def plan(
    model: common.ModelArgument,
    context: common.Context = None,
    quantize: common.Quantize = None,
    cache_dtype: common.CacheDtype = "f16",
    lora: common.Lora = None,
    sequences: Annotated[int, typer.Option(min=1, help="How many fill the context at once.")] = 1,
    budget: Annotated[str | None, typer.Option(help="Find the longest context that fits this, such as 8GB.")] = None,
    json: common.Json = False,
    family: common.FamilyFiles = None,
) -> None:
    """Show the device memory that a model needs, from its headers alone."""
    limit = None if budget is None else common.parse_bytes("--budget", budget)
    planned = make_plan(open_checkpoint(model, lora), quantize, cache_dtype=cache_dtype)
    estimate = planned.estimate(context, sequences)
    report = asdict(estimate) | {"total": estimate.total}
    if limit is not None:
        report |= {"budget": limit, "longest_context": planned.longest_context(limit, sequences)}
    if json:
        common.print_json(report)
    else:
        parts = {"weights": "weights", "kv_cache": "cache", "scratch": "scratch", "total": "total"}
        rows = [[label, common.byte_size(report[key])] for key, label in parts.items()]
        several = f", for {sequences:,} sequences" * (sequences > 1)
        common.print_table([f"With a context of {estimate.context:,}{several}", ""], rows)
    if limit is None:
        return
    longest = report["longest_context"]
    if not json:
        own = ", which is the model's own limit" if longest == planned.max_positions else ""
        fits = f"The longest context in {budget} is {longest:,} tokens{own}."
        print(f"\n{fits}" if longest else f"\nIt does not fit in {budget}.")
    if not longest:
        raise typer.Exit(1)
