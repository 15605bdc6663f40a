"""A loaded model."""

import threading
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Unpack

from numpy.typing import ArrayLike

from gpuffn import checks
from gpuffn.checks import Array
from gpuffn.engine.batch import run_all, slot_count
from gpuffn.engine.generation import Completion, Generation
from gpuffn.engine.options import Options
from gpuffn.engine.plan import Plan
from gpuffn.engine.profile import Profile, Profiler
from gpuffn.engine.prompts import Prompt, Prompts
from gpuffn.engine.runner import Runner
from gpuffn.engine.scheduler import Scheduler
from gpuffn.errors import ArgumentError, ArgumentTypeError, Error
from gpuffn.io.checkpoint import Checkpoint
from gpuffn.io.source import Source, open_checkpoint
from gpuffn.models import build_decoder
from gpuffn.runtime.device import Device
from gpuffn.runtime.kernel import Shader
from gpuffn.text.chat import Messages, checked_messages
from gpuffn.text.tokenizer import Tokenizer
from gpuffn.verify.proof import on_a_sound_device, prove


class Stream:
    """An iterator of text. Closing or dropping it stops the generation."""

    def __init__(self, scheduler: Scheduler, generation: Generation) -> None:
        self._scheduler, self._generation, self._taken = scheduler, generation, 0
        self._started = False

    def __iter__(self) -> "Stream":
        return self

    def __next__(self) -> str:
        generation = self._generation
        try:
            generation.read_tokens = None
            if not self._started:
                self._started = True
                self._scheduler.waiting.append(generation)
            while self._taken == len(generation.pieces) and not generation.finish_reason:
                self._scheduler.step()
            generation.read_tokens = len(generation.tokens)
        except BaseException:
            self.close()
            raise
        if self._taken == len(generation.pieces):
            self._scheduler.settle()
            generation.completion()  # raises what a hook raised
            raise StopIteration
        self._taken += 1
        return generation.pieces[self._taken - 1]

    @property
    def completion(self) -> Completion:
        """All that has been generated so far."""
        return self._generation.completion()

    def close(self) -> None:
        self._generation.cancel()

    def __del__(self) -> None:
        if hasattr(self, "_generation"):  # Ctrl-C may have cut `__init__` short
            self.close()


class Model:
    """Make one with `load`. It keeps its latest sequence in its cache, so a prompt that extends it costs only what is new."""

    def __init__(self, plan: Plan, context: int, device: Device, progress: bool) -> None:
        self.plan, self.context, self.device = plan, context, device
        self.name = plan.checkpoint.name
        self._prompts = Prompts(plan, context)
        self._decoder = build_decoder(plan.checkpoint, device, plan.quantize, plan.precision, progress)
        self.vocabulary_size = self._decoder.vocabulary
        self._scheduler: Scheduler | None = None
        self._profiler = Profiler()
        self._lock = threading.Lock()

    def __repr__(self) -> str:
        return f"Model({self.name!r}, context={self.context}, device={self.device})"

    @property
    def tokenizer(self) -> Tokenizer:
        return self._prompts.tokenizer

    def make_scheduler(self, slots: int, context: int) -> Scheduler:
        """A scheduler over these weights, with a cache of its own."""
        with self.plan.fitting(self.device, context, slots, loaded=True):
            scratch = self.plan.scratch_sizes(context, slots)
            return Scheduler(Runner(self._decoder, slots, context, scratch, self._prompts.config.bans, self._profiler))

    @property
    def scheduler(self) -> Scheduler:
        with self._lock:
            self._scheduler = self._scheduler or self.make_scheduler(1, self.context)
            return self._scheduler

    def logits(self, token_ids: ArrayLike) -> Array:
        """float32 [tokens, vocabulary], from an empty context."""
        return self.scheduler.logits(self._prompts.checked_ids("token_ids", token_ids))

    def profile(self) -> AbstractContextManager[Profile]:
        """`with model.profile() as profile:` adds up the GPU time, by kernel, of all that the model runs in the block.

        Compiling is not counted. Each step is waited for, so the wall time in the block is longer than usual.
        """
        return self._profiler.running(self.device)

    def shaders(self, tokens: int = 1) -> list[Shader]:
        """The shaders that a step runs on this device: a decode step for one token, and prefill for more."""
        return self.scheduler.shaders(checks.integer("tokens", tokens, 1, self.scheduler.runner.chunk))

    def prepare(self, prompt: Prompt | Messages, options: Mapping[str, Any], text: bool = False) -> Generation:
        """Check a request and make the sequence that a scheduler runs. With `text`, it needs a tokenizer."""
        return self._prompts.prepare(prompt, options, text)

    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Completion:
        """Continue text or token ids. A model with no usable tokenizer takes ids, and gives an empty `text`."""
        return self._complete(self.prepare(prompt, options))

    def chat(self, messages: Messages, **options: Unpack[Options]) -> Completion:
        """The assistant's next turn, through the model's own template."""
        return self._complete(self.prepare(checked_messages(messages), options))

    def _complete(self, generation: Generation) -> Completion:
        stream = Stream(self.scheduler, generation)
        try:
            for _ in stream:
                pass
        except BaseException:
            stream.close()
            raise
        return stream.completion

    def stream(self, prompt: Prompt | Messages, **options: Unpack[Options]) -> Stream:
        """Text as it is generated, for a prompt or for messages."""
        return Stream(self.scheduler, self.prepare(prompt, options, text=True))

    def generate_batch(
        self,
        prompts: Iterable[Prompt | Messages],
        *,
        each: Sequence[Options] | None = None,
        max_batch: int | None = None,
        cache_budget: int | None = None,
        return_errors: bool = False,
        progress: bool = True,
        **options: Unpack[Options],
    ) -> list[Any]:
        """A `Completion` for each prompt or list of messages, as `generate` or `chat` would give it.

        `each` has each sequence's own options. Up to `max_batch` run at once, in a cache of at most `cache_budget`
        bytes, 1 GiB by default. With `return_errors`, a sequence that fails has its exception in its place.
        """
        if isinstance(prompts, str | Mapping) or not isinstance(prompts, Iterable):
            raise ArgumentTypeError(f"prompts must be a list of prompts, got {type(prompts).__name__}")
        prompts = list(prompts)
        each = [{}] * len(prompts) if each is None else each
        if (
            not isinstance(each, Sequence)
            or len(each) != len(prompts)
            or not all(isinstance(own, Mapping) for own in each)
        ):
            raise ArgumentError(f"each must be a list of {len(prompts)} dicts of options, got {each!r:.60}")
        most = (
            (8 if self.device.info.is_software else 32) if max_batch is None else checks.integer("max_batch", max_batch)
        )
        outcomes: list[Generation | Error] = []
        for index, (prompt, own) in enumerate(zip(prompts, each, strict=True)):
            try:
                outcomes.append(self.prepare(prompt, {**options, **own}))
            except Error as error:
                if not return_errors:
                    raise type(error)(f"prompts[{index}]: {error}") from error
                outcomes.append(error)
        if generations := [outcome for outcome in outcomes if isinstance(outcome, Generation)]:
            length = max(generation.limit for generation in generations)
            slots = slot_count(self.plan, length, min(most, len(generations)), cache_budget)
            run_all(self.make_scheduler(slots, length), generations, progress)
        return [
            outcome if isinstance(outcome, Error) else (return_errors and outcome.error) or outcome.completion()
            for outcome in outcomes
        ]


def load(
    source: Source | Checkpoint,
    quantize: str | None = None,
    context: int | None = None,
    device: Device | None = None,
    *,
    progress: bool = True,
    precision: str = "exact",
) -> Model:
    """Load a GGUF file, a Hugging Face folder, a Hub id, or `id:Q4_K_M` for one file of a GGUF repository.

    Weights keep their stored values unless `quantize` names a dtype. `context` is the most tokens in a sequence:
    by default 4096, or the model's own limit if that is less. With `precision="fast"`, a GPU may round the
    activations of a prompt to 8 bits.
    """
    return load_for(lambda prompts: None, source, quantize, context, device, progress, precision)


def load_for(
    check: Callable[[Prompts], object],
    source: Source | Checkpoint,
    quantize: str | None,
    context: int | None,
    device: Device | None,
    progress: bool,
    precision: str,
) -> Model:
    """`load`, where `check` tries what the caller will ask of the model before any weight is downloaded or read."""
    checkpoint = open_checkpoint(source)

    def proven_plan(device: Device) -> Plan:
        plan = Plan(checkpoint, quantize, device, precision)
        check(Prompts(plan, plan.checked_context(context)))
        prove(device, plan.uses(plan.checked_context(context)))
        return plan

    device, plan = on_a_sound_device(device, proven_plan)
    context = plan.checked_context(context)
    if context > plan.decoder.max_positions:
        warnings.warn(
            f"{checkpoint.name} was trained on {plan.decoder.max_positions} tokens, not {context}", stacklevel=2
        )
    with plan.fitting(device, context):
        checkpoint.has_tokenizer  # noqa: B018 (read now, so that the model needs no file later)
        checkpoint.fetch()
        model = Model(plan, context, device, progress)
    checkpoint.require_unchanged()
    return model


def load_tokenizer(source: Source) -> Tokenizer:
    """The tokenizer of any source that `load` takes, without its weights."""
    return open_checkpoint(source).load_tokenizer()
