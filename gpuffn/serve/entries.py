"""From the command line's models to a catalog. Each is checked from its headers, so a fault shows at the start."""

import contextlib
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from gpuffn.engine.limits import DEFAULT_CACHE_BUDGET
from gpuffn.errors import ArgumentError, Error
from gpuffn.io.checkpoint import Checkpoint
from gpuffn.llm.cache_budget import require_enough
from gpuffn.llm.encoder import require_task
from gpuffn.llm.loading import LoadOptions, checked_plan, make_plan
from gpuffn.llm.memory_limit import Companion
from gpuffn.llm.plan import BasePlan, Plan
from gpuffn.llm.prompts import Prompts
from gpuffn.models.registry import open_checkpoint
from gpuffn.runtime.device import Device
from gpuffn.serve.catalog import Entry
from gpuffn.serve.names import known_name
from gpuffn.serve.residents import Sizes


class Named(NamedTuple):
    name: str | None
    source: str

    @classmethod
    def parse(cls, text: str) -> "Named":
        """Read [NAME=]SOURCE. A path or a URL may have that sign in it too."""
        name, sign, source = text.partition("=")
        if not sign or "?" in name or os.path.exists(os.path.expanduser(text)):  # noqa: PTH110, PTH111 (as in names.py)
            return cls(None, text)
        if not (name and source):
            raise ArgumentError(f"A name and its source must be written NAME=SOURCE, got {text!r}")
        return cls(name, source)


def with_loras(options: LoadOptions, given: Sequence[str]) -> LoadOptions:
    """A LoRA with no name becomes part of the model itself."""
    parsed = [Named.parse(each) for each in given]
    names = [each.name for each in parsed]
    if len(set(names)) < len(names):
        raise ArgumentError("--lora takes one value without a name. Give each LoRA a name of its own, as NAME=PATH.")
    loras = {name: source for name, source in parsed if name}
    return replace(options, lora=next((source for name, source in parsed if not name), None), loras=loras)


def _buffers(plan: BasePlan, context: int, sizes: Sizes) -> list[int]:
    """A cache grows as it is used, so all of its budget is counted, or another model might take that memory first."""
    caches = plan.cache_buffers(context, sizes.parallel)
    budget = sizes.cache_budget or max(DEFAULT_CACHE_BUDGET, sum(plan.cache_buffers(context, 1)))
    share = min(1, budget / max(1, sum(caches)))
    fixed = plan.weight_buffers(()) + plan.scratch_buffers(context, sizes.parallel)
    return fixed + [round(size * share) for size in caches]


def _private_paths(checkpoint: Checkpoint, options: LoadOptions) -> list[Path]:
    sources = [checkpoint.name, checkpoint.lora and checkpoint.lora.name, options.vision, *options.loras.values()]
    paths = [os.path.expanduser(each) for each in sources if isinstance(each, str)]  # noqa: PTH111 (as in names.py)
    return [Path(each).absolute() for each in paths if os.path.exists(each)]  # noqa: PTH110


def _entry(named: Named, plan: BasePlan, options: LoadOptions, sizes: Sizes, is_companion: bool = False) -> Entry:
    checkpoint = plan.checkpoint
    checkpoint.tokenizer  # noqa: B018 (every route takes or gives text)
    task = "generate"
    if not checkpoint.generates:
        task = checkpoint.pooling.task if checkpoint.pooling else "embed"
        require_task(checkpoint, task)
    context = plan.checked_context(options.context)
    if isinstance(plan, Plan):
        if sizes.cache_budget:
            require_enough(plan.sizing, context, sizes.cache_budget)
        with contextlib.suppress(Error):  # The first schema reads the whole vocabulary, which would stall every client.
            Prompts(plan, context).prepare([0], {"schema": {}})
    buffers = _buffers(plan, context, sizes)
    if isinstance(options.draft, str) and options.draft != "prompt":
        draft = make_plan(
            open_checkpoint(options.draft, vision=False), options.quantize, cache_dtype=options.cache_dtype
        )
        buffers += _buffers(draft, context, sizes._replace(parallel=1))
    return Entry(
        name=named.name or known_name(named.source, checkpoint),
        source=named.source,
        options=options,
        checkpoint=checkpoint,
        task=task,
        context=context,
        sees_images=plan.vision is not None,
        buffers=buffers,
        private_paths=_private_paths(checkpoint, options),
        is_companion=is_companion,
    )


def checked_entries(
    models: Sequence[Named], companions: dict[str, Named], options: LoadOptions, sizes: Sizes, like: Device
) -> list[Entry]:
    """`companions` has an encoder for some tasks. The first of the `models` gets all of the `options`."""
    for_encoders = LoadOptions(precision=options.precision, gpu_memory=options.gpu_memory)
    companion_entries = []
    beside = []
    for task, named in companions.items():
        require_task(checkpoint := open_checkpoint(named.source), task)
        plan = checked_plan(checkpoint, for_encoders, like)
        companion_entries.append(_entry(named, plan, for_encoders, sizes, is_companion=True))
        beside.append(Companion(plan, plan.checked_context(None)))

    # A LoRA, a draft, a template and an mmproj each belong to one model.
    for_others = replace(options, lora=None, loras={}, draft=None, chat_template=None, vision=bool(options.vision))
    entries: list[Entry] = []
    for named in models:
        checkpoint = open_checkpoint(named.source)
        own = for_others if checkpoint.generates else for_encoders
        own = replace(own if entries else options, companions=beside)
        entries.append(_entry(named, checked_plan(checkpoint, own, like), own, sizes))
    return entries + companion_entries
