"""From a caller's prompt and options to a sequence to generate. It needs no weights, so a fault can show before those load."""

import functools
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from numpy.typing import ArrayLike

from gpuffn import checks
from gpuffn.engine import options as option_checks
from gpuffn.engine.generation import Generation
from gpuffn.engine.images import ImageSpans
from gpuffn.engine.penalties import Penalties
from gpuffn.engine.request import AllLogits, Scoring
from gpuffn.engine.schema import Constraint, json_schema
from gpuffn.errors import ArgumentError, MissingFileError, UnsupportedError, too_long
from gpuffn.llm.chats import Chat
from gpuffn.llm.generation_config import read_generation_config
from gpuffn.llm.image_prompts import ImagePrompts
from gpuffn.llm.plan import Plan
from gpuffn.nn.cache import cache_specs
from gpuffn.text.grammar import Grammar
from gpuffn.text.image_parts import ImagePart
from gpuffn.text.messages import Messages, are_messages
from gpuffn.text.stops import StoppingParser
from gpuffn.text.stream import TextStream
from gpuffn.text.tokenizer import Tokenizer, far_too_long, token_ids

Prompt = str | ArrayLike


def _plain_grammar(options: Mapping[str, Any]) -> str | None:
    if "schema" not in options:
        return None
    grammar = Grammar({})
    return grammar.text_of(grammar.json(json_schema(options["schema"])))


class Prompts:
    def __init__(self, plan: Plan, context: int, lora: str | None = None) -> None:
        """With `lora`, it makes the requests of that named LoRA, which may have a tokenizer of its own."""
        self.plan = plan
        self.context = context
        self._lora = lora
        self._vocabulary = plan.decoder.vocabulary
        self.config = read_generation_config(plan.checkpoint.generation, self._vocabulary)
        self._forgets = any(spec.group.kind in ("windowed", "recurrent") for spec in cache_specs(plan.decoder))
        self._named = {name: Prompts(plan, context, name) for name in plan.loras} if lora is None else {}

    def of_lora(self, lora: object) -> "Prompts":
        """Return the prompts of the LoRA that a caller names, or these ones for None."""
        if lora is None:
            return self
        if not isinstance(lora, str) or lora not in self._named:
            raise option_checks.unknown_lora(lora, self._named)
        return self._named[lora]

    @property
    def tokenizer(self) -> Tokenizer:
        return self.plan.checkpoint_for(self._lora).tokenizer

    @functools.cached_property
    def _image_prompts(self) -> ImagePrompts:
        if self._lora in self.plan.why_blind:
            raise ArgumentError(f"{self.plan.checkpoint.name} cannot see images: {self.plan.why_blind[self._lora]}")
        assert self.plan.vision
        return ImagePrompts(
            self.plan.vision.tower, self.plan.decoder, self.tokenizer, self.context, self.plan.tile_tokens
        )

    def _optional_tokenizer(self) -> Tokenizer | None:
        try:
            return self.tokenizer
        except (MissingFileError, UnsupportedError):
            return None

    def _of_a_size_to_encode(self, name: str, text: str) -> str:
        if len(self.tokenizer.start_of(checks.text(name, text), self.context)) < len(text):
            raise far_too_long(name, self.context)
        return text

    def _opened(self, name: str, prompt: object) -> object:
        """Text that is to be continued gets no closing token."""
        if not isinstance(prompt, str):
            return prompt
        return self.tokenizer.encode(self._of_a_size_to_encode(name, prompt), add_eos=False)

    def checked_ids(self, name: str, value: object, needs_reply: bool = False) -> list[int]:
        ids = token_ids(name, value, self._vocabulary)
        if not ids:
            raise ArgumentError(f"{name} must have at least one token, got none")
        most = self.context - 1 if needs_reply else self.context
        if len(ids) > most:
            with_room = ", with room for a reply" if needs_reply else ""
            raise too_long(
                f"{name} must fit the context of {self.context} tokens{with_room}, "
                f"got {len(ids)} tokens. Shorten it, or load the model with a longer context."
            )
        return ids

    def prepare(
        self, prompt: Prompt | Messages, options: Mapping[str, Any], text: bool = False, runs_soon: bool = True
    ) -> Generation:
        """Check a prompt and its options, and return their generation. With `text`, the model needs a tokenizer.

        Unless it `runs_soon`, its images stay compressed.
        """
        options = option_checks.given_options(options)
        return self.of_lora(options.get("lora"))._generation(prompt, options, text, runs_soon)

    def _generation(
        self, prompt: Prompt | Messages, options: Mapping[str, Any], text: bool, runs_soon: bool
    ) -> Generation:
        sampling = option_checks.checked_sampling(options, self.config.sampling)
        stop = option_checks.checked_stop(options.get("stop", self.config.stop))
        max_tokens = checks.integer("max_tokens", options.get("max_tokens", self.context), 0)
        salt = option_checks.salt_of(options)
        chat = self._chat(prompt, options, salt, runs_soon)
        ids = self.checked_ids("prompt", chat.ids if chat else self._opened("prompt", prompt), needs_reply=True)
        stable = self._stable_length(ids, chat)

        needs_tokenizer = text or stop or "schema" in options
        tokenizer = self.tokenizer if needs_tokenizer else self._optional_tokenizer()
        end_tokens = self.config.end_tokens
        if tokenizer:
            end_tokens |= tokenizer.end_ids
        constraint = self._constraint(chat, options, end_tokens, salt)
        if chat:
            end_tokens |= chat.end_tokens
        logprobs = options.get("logprobs")
        if logprobs is not None:
            logprobs = checks.integer("logprobs", logprobs, 0, min(option_checks.MAX_LOGPROBS, self._vocabulary))
        stop_tokens = frozenset(token_ids("stop_token_ids", options.get("stop_token_ids", ()), self._vocabulary))

        parser = None
        if chat and chat.parser:
            stop, stop_in_answer = chat.split_stops(stop)
            parser = StoppingParser(chat.parser, stop_in_answer)
        text_stream = None
        if tokenizer:
            continued_ids = [] if chat and chat.starts_turn else ids
            text_stream = TextStream(tokenizer, continued_ids, stop, chat.markers if chat else None)
        return Generation(
            ids,
            limit=min(len(ids) + max_tokens, self.context),
            sampling=sampling,
            penalties=self._penalties(ids, options, never_banned=end_tokens if constraint else ()),
            end_tokens=stop_tokens if options.get("ignore_eos") else end_tokens | stop_tokens,
            text=text_stream,
            parser=parser,
            hook=options.get("logits_hook"),
            constraint=constraint,
            logprobs=logprobs,
            stable=stable,
            salt=salt,
            images=chat.images if chat else ImageSpans(),
            lora=self._lora,
        )

    def _chat(self, prompt: Prompt | Messages, options: Mapping[str, Any], salt: bytes, runs_soon: bool) -> Chat | None:
        """Return None for a plain prompt, which must not come with the options of a chat."""

        def encode_with_images(text: str, images: Sequence[ImagePart]) -> tuple[list[int], ImageSpans]:
            return self._image_prompts.encode(text, images, salt, runs_soon)

        variables = option_checks.template_variables(options)
        if are_messages(prompt):
            return Chat(self.tokenizer, prompt, options, variables, self.context, encode_with_images)
        chat_options = list(variables) + [name for name in ("tools", "tool_choice") if name in options]
        if chat_options:
            raise ArgumentError(f"{', '.join(chat_options)} needs messages for a chat template, got a plain prompt")
        return None

    def _stable_length(self, ids: list[int], chat: Chat | None) -> int:
        """Return how many of the prompt's tokens a later request is likely to take from the cache."""
        if chat and chat.starts_turn and self._forgets:
            # The next turn may spell the start of this answer differently.
            return chat.length_before_the_reply()
        return len(ids) - 1

    def _constraint(
        self, chat: Chat | None, options: Mapping[str, Any], end_tokens: Collection[int], salt: bytes
    ) -> Constraint | None:
        grammar = chat.grammar() if chat else _plain_grammar(options)
        if not grammar:
            return None
        if options.get("ignore_eos"):
            raise ArgumentError("A schema or a forced call needs the end token to end the text, got ignore_eos")
        return Constraint(grammar, self.tokenizer, self._vocabulary, end_tokens, salt)

    def _penalties(self, ids: list[int], options: Mapping[str, Any], never_banned: Collection[int]) -> Penalties:
        repetition = options.get("repetition_penalty", self.config.repetition_penalty)
        return Penalties(
            prompt=ids,
            repetition=checks.real("repetition_penalty", repetition, 1e-3, 1e3),
            presence=checks.real("presence_penalty", options.get("presence_penalty", 0.0), -2.0, 2.0),
            frequency=checks.real("frequency_penalty", options.get("frequency_penalty", 0.0), -2.0, 2.0),
            bias=option_checks.checked_bias(options.get("logit_bias", {}), self._vocabulary),
            bans={token: draws for token, draws in self.config.bans.items() if token not in never_banned},
        )

    def count(self, messages: Messages, options: Mapping[str, Any]) -> int:
        options = option_checks.given_options(options)
        chat = self.of_lora(options.get("lora"))._chat(
            messages, options, option_checks.salt_of(options), runs_soon=False
        )
        assert chat
        return len(chat.ids)

    def scorings(self, context: Prompt | Messages, continuations: Iterable[Prompt]) -> list[Scoring]:
        chat = self._chat(context, {}, b"", runs_soon=True)
        ids = self.checked_ids("context", chat.ids if chat else self._opened("context", context))
        scorings = []
        for index, each in enumerate(continuations):
            name = f"continuations[{index}]"
            if isinstance(each, str):
                own = self.tokenizer.encode_after(ids, self._of_a_size_to_encode(name, each))
            else:
                own = token_ids(name, each, self._vocabulary)
            scorings.append(Scoring(self.checked_ids(f"{name} with its context", ids + own), start=len(ids)))
            scorings[-1].lora = self._lora
            if chat:
                scorings[-1].images = chat.images
        return scorings

    def all_logits(self, ids: ArrayLike) -> AllLogits:
        request = AllLogits(self.checked_ids("token_ids", ids), self._vocabulary)
        request.lora = self._lora
        return request
