"""A loaded model."""

import math
import os
import threading
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn, Unpack

from numpy.typing import ArrayLike

from gpuffn import checks
from gpuffn.checks import Array
from gpuffn.engine.completion import Completion
from gpuffn.engine.drafts import ModelDrafts, PromptDrafts, Speculation
from gpuffn.engine.engine import CLOSED, Engine
from gpuffn.engine.generation import Generation
from gpuffn.engine.limits import Limits
from gpuffn.engine.options import Options, takes_options
from gpuffn.engine.runner import Runner
from gpuffn.errors import ArgumentError, ArgumentTypeError, Error, StateError, UnsupportedError
from gpuffn.io.destinations import require_no_model
from gpuffn.io.hf.peft import require_no_other_lora, write_peft
from gpuffn.io.lora import LoRA
from gpuffn.llm.batch import detached, run_all
from gpuffn.llm.cache_budget import CacheBudget, limited
from gpuffn.llm.loaded import Loaded
from gpuffn.llm.plan import Plan
from gpuffn.llm.prompts import Prompt, Prompts
from gpuffn.llm.stream import Stream
from gpuffn.models.base import Decoder
from gpuffn.models.lora import with_lora
from gpuffn.runtime.device import Device
from gpuffn.runtime.kernel import Shader
from gpuffn.text.messages import Messages, listed_messages
from gpuffn.text.tokenizer import Tokenizer

_COUNTED_CONTEXTS = 4  # A text that is far longer than this many contexts is refused, and not counted.
_LAYER_BYTES = 4e6  # A layer's dispatches take about as long as reading this much more.


def _step_cost(plan: Plan) -> float:
    return plan.weights + _LAYER_BYTES * len(plan.decoder.layers)


def no_pooling(name: str) -> str:
    return f"{name} has no pooling, so it cannot embed or rerank: it is a model for generating text"


class Model(Loaded):
    """Make one with `load`. What it has computed stays in its cache, so a prompt costs only what is new in it."""

    def __init__(self, plan: Plan, context: int, device: Device, progress: bool) -> None:
        super().__init__(plan.checkpoint, context, device)
        self.plan = plan
        self.vocabulary_size = plan.decoder.vocabulary
        self.draft: Model | str | None = None
        self._prompts = Prompts(plan, context)
        self._decoder: Decoder | None = plan.load(device, progress)
        self._mixed = plan.mixed(self._decoder, plan.lora)
        self._tower = plan.vision.load(device, progress) if plan.vision else None
        self.fingerprint = plan.read_fingerprint()
        self._engine: Engine | None = None
        self._lock = threading.Lock()

    @property
    def decoder(self) -> Decoder:
        decoder = self._decoder
        if not decoder:
            raise StateError(CLOSED)
        return decoder

    @property
    def sees_images(self) -> bool:
        """Whether its messages may have images."""
        return None not in self.plan.why_blind

    @property
    def loras(self) -> list[str]:
        """The names that the option `lora` takes."""
        return list(self.plan.loras)

    def tokenizer_for(self, lora: str | None) -> Tokenizer:
        """The tokenizer, with its chat template, of the calls that name `lora`. A LoRA's folder may bring its own."""
        return self._prompts.of_lora(lora).tokenizer

    def drop_cache(self) -> None:
        """Free the cache. A generation that is under way keeps it until it ends."""
        self._engine = None

    def set_lora(self, lora: LoRA) -> None:
        """Later calls get another engine, so they find nothing that was cached without it."""
        with self._lock:
            self.plan.require_room_for(lora, self.context)
            decoder = with_lora(self.decoder, lora)
            mixed = self.plan.mixed(decoder, lora)
            self._engine = None
            self._decoder = decoder
            self._mixed = mixed
            self.plan.set_lora(lora)

    def save_lora(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the model's LoRA into `folder`, in PEFT's format. `gf.load(folder)` loads it with its base.

        Another LoRA there is replaced only with `overwrite`. A folder that holds a model is always refused.
        """
        if not self.plan.lora:
            raise StateError(f"{self.name} has no LoRA to save: load one with it, or call gf.finetune")
        path = Path(folder).expanduser()
        require_no_model(path)
        if not overwrite:
            require_no_other_lora(path, self.plan.lora, self._checkpoint)
        write_peft(path, self.plan.lora, self._checkpoint)

    @property
    def engine(self) -> Engine:
        with self._lock:
            decoder = self.decoder
            if not self._engine:
                scratch = self.plan.scratch_sizes(self.context)
                runner = Runner(
                    decoder, self.context, self.plan.cache_dtype, scratch, self._profiler, self._tower, self._mixed
                )
                self._engine = Engine(runner, self._usual_limits(runner), self._speculation())
            return self._engine

    def _usual_limits(self, runner: Runner) -> Limits:
        return runner.limits(8 if self.device.info.is_software else 32, runner.sizing.blocks(1, self.context))

    def _speculation(self) -> Speculation | None:
        if not isinstance(self.draft, Model):
            return PromptDrafts() if self.draft else None
        relative_cost = _step_cost(self.draft.plan) / _step_cost(self.plan)
        return ModelDrafts(self.draft.engine, self.vocabulary_size, relative_cost)

    def close(self) -> None:
        """Free its device memory now. Whatever it was still generating ends with a `StateError`."""
        if self._engine:
            self._engine.close()
        self._decoder = None
        self._mixed = None
        self._tower = None
        self._engine = None
        self.draft = None

    def _cannot_encode(self, *arguments: Any, **options: Any) -> NoReturn:
        """Only an `Encoder` does this."""
        raise UnsupportedError(no_pooling(self.name))

    embed = rerank = _cannot_encode

    def logits(self, token_ids: ArrayLike, *, lora: str | None = None) -> Array:
        """float32 [tokens, vocabulary], from an empty context. `lora` is one of the model's `loras`."""
        request = self._prompts.of_lora(lora).all_logits(token_ids)
        run_all(self.engine, [request], progress=False)
        return request.logits

    def score(
        self, context: Prompt | Messages, continuations: Iterable[Prompt], *, lora: str | None = None
    ) -> list[float]:
        """For each continuation, the sum of its tokens' log-probabilities after `context`, which is read once.

        Each is text or token ids. The context may also be messages, and the continuations are then answers to them.
        `lora` is one of the model's `loras`.
        """
        if isinstance(continuations, str) or not isinstance(continuations, Iterable):
            raise ArgumentTypeError(f"continuations must be a list of texts or of id lists, got {continuations!r:.60}")
        requests = self._prompts.of_lora(lora).scorings(context, continuations)
        run_all(self.engine, requests, progress=False)
        return [math.fsum(request.logprob_values) for request in requests]

    def shaders(self, tokens: int = 1) -> list[Shader]:
        """The shaders that a step runs on this device: a decode step for one token, and prefill for more."""
        runner = self.engine.runner
        tokens = checks.integer("tokens", tokens, 1, min(runner.step_tokens, self.context))
        shape = runner.prefill_shapes(tokens, 1, 1, tokens)[0] if tokens > 1 else runner.shape(1, 1, 1, 1)
        return self.engine.exclusively(lambda: runner.rehearse(shape))

    def prepare(self, prompt: Prompt | Messages, options: Mapping[str, Any], text: bool = False) -> Generation:
        """Check a request and make the sequence that the engine runs. With `text`, it needs a tokenizer."""
        return self._prompts.prepare(prompt, options, text)

    @takes_options
    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Completion:
        """Continue text or token ids. A model with no usable tokenizer takes ids, and gives an empty `text`."""
        return self._complete(self.prepare(prompt, options))

    @takes_options
    def chat(self, messages: Messages, **options: Unpack[Options]) -> Completion:
        """The assistant's next turn, through the model's own template."""
        return self._complete(self.prepare(listed_messages(messages), options))

    @takes_options
    def count_tokens(self, messages: Messages, **options: Unpack[Options]) -> int:
        """The length of the prompt that `chat` would make, with its tools and images. It may be past the context."""
        return Prompts(self.plan, _COUNTED_CONTEXTS * self.context).count(listed_messages(messages), options)

    def _complete(self, generation: Generation) -> Completion:
        self.engine.finish(generation)
        return generation.completion()

    @takes_options
    def stream(self, prompt: Prompt | Messages, **options: Unpack[Options]) -> Stream:
        """Text as it is generated, for a prompt or for messages."""
        return Stream(self.engine, self.prepare(prompt, options, text=True))

    @takes_options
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
        engine = self.engine
        usual = self._usual_limits(engine.runner)
        most = usual.sequences if max_batch is None else checks.integer("max_batch", max_batch)
        outcomes: list[Generation | Exception] = []
        for index, (prompt, own) in enumerate(zip(prompts, each, strict=True)):
            try:
                outcomes.append(self._prompts.prepare(prompt, {**options, **own}, runs_soon=index < most))
            except Error as error:
                if not return_errors:
                    raise type(error)(f"prompts[{index}]: {error}") from error
                outcomes.append(detached(error))
        if generations := [outcome for outcome in outcomes if isinstance(outcome, Generation)]:
            length = max(generation.limit for generation in generations)
            count = min(most, len(generations))
            budget = CacheBudget(engine.runner, count, length, cache_budget, self.plan.room(self.context, count))
            for generation in generations:
                budget.fit(generation)
            with limited(engine, budget, usual):
                run_all(engine, generations, progress, return_errors)
        return [each.error or each.completion() if isinstance(each, Generation) else each for each in outcomes]
