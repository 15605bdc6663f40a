"""From a source to a model on a device that can be trusted."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from gpuffn import checks
from gpuffn.errors import ArgumentError, UnsupportedError
from gpuffn.io.checkpoint import Checkpoint
from gpuffn.io.hf.lora_copies import require_unchanged_copies
from gpuffn.io.source import Source, open_loras
from gpuffn.llm.encoder import Encoder, cannot_generate
from gpuffn.llm.encoder_plan import EncoderPlan
from gpuffn.llm.encoder_runner import STEP_TOKENS
from gpuffn.llm.fitting import Fitting, report_split
from gpuffn.llm.memory_limit import Companion
from gpuffn.llm.model import Model, no_pooling
from gpuffn.llm.plan import BasePlan, MemoryEstimate, Plan
from gpuffn.llm.prompts import Prompts
from gpuffn.models.registry import open_checkpoint
from gpuffn.runtime.device import Device
from gpuffn.text.tokenizer import Tokenizer
from gpuffn.verify.proof import on_a_sound_device, prove

M = TypeVar("M", Model, Encoder)


@dataclass(frozen=True)
class LoadOptions:
    quantize: str | None = None
    context: int | None = None
    precision: str = "fast"
    cache_dtype: str = "f16"
    draft: Source | Checkpoint | Model | None = None
    lora: Source | None = None
    chat_template: Source | None = None
    gpu_memory: int | float | str | None = None
    vision: bool | Source = True
    companions: Sequence[Companion] = ()
    """Models that will be loaded later, and must fit beside this one."""
    loras: Mapping[str, Source] = field(default_factory=dict)
    """LoRAs that a request chooses by name. It then gets the base with that one alone, and without `lora`."""


def _single_and_named(lora: Source | Mapping[str, Source] | None) -> tuple[Source | None, Mapping[str, Source]]:
    return (None, lora) if isinstance(lora, Mapping) else (lora, {})


def load(
    source: Source | Checkpoint,
    quantize: str | None = None,
    context: int | None = None,
    device: Device | None = None,
    *,
    progress: bool = True,
    precision: str = "fast",
    cache_dtype: str = "f16",
    draft: Source | Checkpoint | Model | None = None,
    lora: Source | Mapping[str, Source] | None = None,
    chat_template: Source | None = None,
    gpu_memory: int | float | str | None = None,
    vision: bool | Source = True,
) -> Model | Encoder:
    """Load a GGUF file, a Hugging Face folder, a Hub id or URL, or `id:Q4_K_M` for one file of a GGUF repository.

    Weights keep their stored values unless `quantize` names a dtype. `context` is the most tokens in a sequence: by
    default the model's own limit, up to 32,768. By default a GPU rounds the activations of a prompt to f16 or to 8 bits,
    and `precision="exact"` keeps them in f32. `cache_dtype="q8_0"` nearly halves the cache. `draft` speeds up decoding
    and leaves the text as it is: it is a smaller model with the same vocabulary, or "prompt" to draft from the
    sequence's own earlier text.
    `lora` is a PEFT folder or Hub id, or a GGUF LoRA. As `source`, a PEFT folder brings its own base.
    A dict of those, by names, loads them all on one copy of the base, and each call chooses one with its own `lora`.
    `chat_template` is a template's name, file or text, which takes the place of the model's own.
    Weights that do not fit the GPU lie in the host's memory. `gpu_memory` is the most bytes of the GPU's own to use, as a
    number or as "8GB".
    `vision=False` leaves out the vision tower of a model that can see. `vision` may also name a GGUF's mmproj file.

    An embedding model or a reranker gives an `Encoder`, and any other a `Model`.
    """
    single, named = _single_and_named(lora)
    options = LoadOptions(
        quantize,
        context,
        precision,
        cache_dtype,
        draft,
        chat_template=chat_template,
        gpu_memory=gpu_memory,
        vision=vision,
        loras=named,
    )
    checkpoint = open_checkpoint(source, single)
    if checkpoint.generates:
        return load_for(lambda prompts: None, checkpoint, options, device, progress)
    return load_encoder(checkpoint, options, device, progress)


def make_plan(
    source: Source | Checkpoint,
    quantize: str | None = None,
    like: Device | None = None,
    precision: str = "fast",
    cache_dtype: str = "f16",
    loras: Mapping[str, Source] | None = None,
) -> BasePlan:
    checkpoint = open_checkpoint(source)
    kind = Plan if checkpoint.generates else EncoderPlan
    return kind(checkpoint, quantize, like, precision, cache_dtype, open_loras(checkpoint, loras or {}))


def estimate_memory(
    source: Source,
    *,
    quantize: str | None = None,
    context: int | None = None,
    cache_dtype: str = "f16",
    sequences: int = 1,
    lora: Source | Mapping[str, Source] | None = None,
    gpu_memory: int | float | str | None = None,
    vision: bool | Source = True,
) -> MemoryEstimate:
    """What `load` with these arguments would hold on the device, once `sequences` have each filled the context.

    Of the base it reads headers only, and needs no adapter. With `gpu_memory`, `host` has the weights that do not fit.
    """
    limit = None if gpu_memory is None else checks.byte_count("gpu_memory", gpu_memory)
    single, named = _single_and_named(lora)
    plan = make_plan(open_checkpoint(source, single, vision=vision), quantize, cache_dtype=cache_dtype, loras=named)
    if limit is not None:
        context = plan.keep_within(limit, context, sequences)
    return plan.estimate(context, sequences)


def _require_rewinding(plan: Plan) -> None:
    if plan.decoder.is_recurrent:
        raise UnsupportedError(
            f"draft needs models that can be wound back, and {plan.checkpoint.name} has recurrent layers, which cannot"
        )


def _require_one_vocabulary(plan: Plan, draft: Plan) -> None:
    """Models of one family pad their vocabularies differently, so their tokenizers decide where they have them."""
    if plan.checkpoint.has_tokenizer and draft.checkpoint.has_tokenizer:
        own = plan.checkpoint.tokenizer.core
        theirs = draft.checkpoint.tokenizer.core
        shared = range(min(own.get_vocab_size(), theirs.get_vocab_size()))
        # A GGUF names its padding, and an instructed model may have a few more special tokens.
        differing = sum(own.id_to_token(index) != theirs.id_to_token(index) for index in shared)
        is_same = differing + abs(own.get_vocab_size() - theirs.get_vocab_size()) <= len(shared) // 100
    else:
        is_same = plan.decoder.vocabulary == draft.decoder.vocabulary
    if not is_same:
        raise ArgumentError(f"draft must have the vocabulary of {plan.checkpoint.name}, got {draft.checkpoint.name}")


def _uploaded(kind: type[M], plan: Any, context: int, asked: int | None, device: Device, progress: bool) -> M:
    with plan.fitting(device, context, asked is not None):
        plan.checkpoint.has_tokenizer  # noqa: B018 (read now, so that the model needs no file later)
        plan.checkpoint.fetch()
        for checkpoint in (plan.checkpoint, *plan.variants.values()):
            require_unchanged_copies(checkpoint, plan.loader.matching.tied_names)
        model = kind(plan, context, device, progress)
    plan.checkpoint.require_unchanged()
    return model


class _Opened(NamedTuple):
    """The headers of all that one load names. They are read once, though it may try several devices."""

    checkpoint: Checkpoint
    variants: Mapping[str, Checkpoint]
    draft: Checkpoint | Model | str | None = None


def _opened_encoder(source: Source | Checkpoint, options: LoadOptions) -> _Opened:
    checkpoint = open_checkpoint(source, options.lora)
    if checkpoint.generates:
        raise UnsupportedError(no_pooling(checkpoint.name))
    if options.draft is not None:
        raise ArgumentError(f"draft is for generating, and {cannot_generate(checkpoint.name)}")
    if options.chat_template is not None:
        raise ArgumentError(f"chat_template is for generating, and {cannot_generate(checkpoint.name)}")
    if not isinstance(options.vision, bool):
        raise ArgumentError(f"vision is for generating, and {cannot_generate(checkpoint.name)}")
    checkpoint.tokenizer  # noqa: B018 (it takes only text, so a fault shows before the weights load)
    return _Opened(checkpoint, open_loras(checkpoint, options.loras))


def _encoder_plan(opened: _Opened, options: LoadOptions, like: Device | None) -> EncoderPlan:
    return EncoderPlan(
        opened.checkpoint, options.quantize, like, options.precision, options.cache_dtype, opened.variants
    )


def load_encoder(source: Source | Checkpoint, options: LoadOptions, device: Device | None, progress: bool) -> Encoder:
    opened = _opened_encoder(source, options)
    fitting = Fitting(options.gpu_memory, device)

    def proven_plan(device: Device) -> tuple[EncoderPlan, int]:
        plan = _encoder_plan(opened, options, device)
        prove(device, plan.uses(plan.checked_context(options.context), [STEP_TOKENS]))
        return plan, fitting.fit(plan, device, options.context, options.companions)

    def attempt(device: Device | None) -> Encoder:
        device, (plan, context) = on_a_sound_device(device, proven_plan)
        return _uploaded(Encoder, plan, context, options.context, device, progress)

    encoder = fitting.run(attempt)
    report_split(encoder.plan, encoder.context, options.context)
    return encoder


def _opened_draft(draft: Source | Checkpoint | Model | None) -> Checkpoint | Model | str | None:
    if draft is None or isinstance(draft, Model):
        return draft
    return "prompt" if draft == "prompt" else open_checkpoint(draft, vision=False)


def _opened_model(source: Source | Checkpoint, options: LoadOptions) -> _Opened:
    checkpoint = open_checkpoint(source, options.lora, options.chat_template, options.vision)
    draft = _opened_draft(options.draft)
    for each in (checkpoint, draft):
        if isinstance(each, Checkpoint) and not each.generates:
            raise UnsupportedError(cannot_generate(each.name))
    return _Opened(checkpoint, open_loras(checkpoint, options.loras), draft)


def _model_plans(opened: _Opened, options: LoadOptions, like: Device | None) -> tuple[list[Plan], list[Companion]]:
    """Return the plans of the model and of a draft that loads with it, and all that must fit beside the model."""
    checkpoint, variants, draft = opened
    plans = [Plan(checkpoint, options.quantize, like, options.precision, options.cache_dtype, variants)]
    if isinstance(draft, Checkpoint):
        plans.append(Plan(draft, options.quantize, like, options.precision, options.cache_dtype))
    if draft:
        _require_rewinding(plans[0])
    for other in [draft.plan] if isinstance(draft, Model) else plans[1:]:
        _require_rewinding(other)
        _require_one_vocabulary(plans[0], other)
    companions = [*options.companions, *map(Companion, plans[1:])]
    if isinstance(draft, Model) and options.gpu_memory is not None:  # What is free leaves it out already.
        companions.append(Companion(draft.plan, draft.context))
    return plans, companions


def checked_plan(source: Source | Checkpoint, options: LoadOptions, like: Device | None) -> BasePlan:
    """Check all that `load_for` or `load_encoder` would from the headers, and return the model's plan.

    With `gpu_memory`, the plan is kept within that. What happens to be free on the device now is not looked at.
    """
    limit = None if options.gpu_memory is None else checks.byte_count("gpu_memory", options.gpu_memory)
    checkpoint = open_checkpoint(source)
    plan: BasePlan
    if checkpoint.generates:
        plans, companions = _model_plans(_opened_model(checkpoint, options), options, like)
        plan = plans[0]
        for each in plans:
            Prompts(each, each.checked_context(None))  # This checks the generation config.
    else:
        plan = _encoder_plan(_opened_encoder(checkpoint, options), options, like)
        companions = list(options.companions)
    # The dry run finds what only a recording shows.
    plan.least(plan.checked_context(options.context), options.context is not None)
    if limit is not None:
        may_move = like is None or like.has_host_buffers or like.info.may_use_host_memory
        plan.keep_within(limit, options.context, companions=companions, may_move=may_move)
    return plan


def load_for(
    check: Callable[[Prompts], object],
    source: Source | Checkpoint,
    options: LoadOptions,
    device: Device | None,
    progress: bool,
) -> Model:
    """`load`, where `check` tries what the caller will ask of the model before any weight is downloaded or read."""
    opened = _opened_model(source, options)
    checkpoint, _, draft = opened
    fitting = Fitting(options.gpu_memory, device)

    def proven_plans(device: Device) -> tuple[list[Plan], int]:
        plans, companions = _model_plans(opened, options, device)
        context = fitting.fit(plans[0], device, options.context, companions)
        check(Prompts(plans[0], context))
        for each in plans:
            prove(device, each.uses(context))
        return plans, context

    def attempt(device: Device | None) -> list[Model]:
        device, (plans, context) = on_a_sound_device(device, proven_plans)
        trained = plans[0].decoder.max_positions
        if context > trained:
            warnings.warn(f"{checkpoint.name} was trained on {trained} tokens, not {context}", stacklevel=5)
        return [_uploaded(Model, each, context, options.context, device, progress) for each in plans]

    model, *drafts = fitting.run(attempt)
    report_split(model.plan, model.context, options.context)
    model.draft = draft if isinstance(draft, Model | str) else next(iter(drafts), None)
    return model


def load_tokenizer(source: Source, *, chat_template: Source | None = None) -> Tokenizer:
    """The tokenizer of any source that `load` takes, without its weights. `chat_template` is as in `load`."""
    return open_checkpoint(source, chat_template=chat_template).tokenizer
