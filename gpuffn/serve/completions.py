"""The replies of /v1/chat/completions and /v1/completions, whole and streamed."""

import itertools
import secrets
import time
from collections.abc import Iterator, Sequence

from gpuffn.engine.generation import Generation
from gpuffn.engine.request import Scoring, TokenLogprob
from gpuffn.serve.completion_requests import ChatRequest, ChoicesRequest, CompletionRequest
from gpuffn.serve.events import Ended, Event, Wrote
from gpuffn.serve.job import Job
from gpuffn.serve.json_text import Json
from gpuffn.serve.offsets import TextOffsets
from gpuffn.serve.protocol import RequestError
from gpuffn.serve.reply import Reply
from gpuffn.text.replies import Piece
from gpuffn.text.tokenizer import Tokenizer

_LEAST_LOGPROB = -9999.0  # OpenAI's, since JSON has no infinity


class _Choice:
    """Each call of `delta` gives what is new since the last."""

    def __init__(self, generation: Generation, tokenizer: Tokenizer) -> None:
        self._generation = generation
        self._tokenizer = tokenizer
        self._tokens = 0

    def _new_logprobs(self, with_end: bool = False) -> list[TokenLogprob]:
        known = self._generation.token_logprobs
        count = len(self._generation.tokens)
        if with_end and self._generation.has_end_token:
            count += 1
        first = self._tokens
        self._tokens = count
        return [known[index] for index in range(first, count)]

    def _spelling(self, token: int) -> str:
        return self._tokenizer.bytes_of(token).decode(errors="backslashreplace")

    def delta(self, piece: Piece) -> Json:
        raise NotImplementedError

    def whole(self) -> Json:
        return self.delta(Piece("text", self._generation.completion().text))


class _ChatChoice(_Choice):
    _calls = 0

    def _entry(self, token: int, logprob: float) -> Json:
        spelled = {"token": self._spelling(token), "bytes": list(self._tokenizer.bytes_of(token))}
        return spelled | {"logprob": max(logprob, _LEAST_LOGPROB)}

    def _logprobs(self) -> Json | None:
        if self._generation.logprobs is None:
            return None
        entries = (
            self._entry(token, logprob) | {"top_logprobs": [self._entry(*each) for each in top]}
            for token, logprob, top in self._new_logprobs()
        )
        return {"content": entries}

    def delta(self, piece: Piece) -> Json:
        delta: Json = {"content": piece.value if piece.kind == "text" else ""}
        if piece.kind == "reasoning":
            delta["reasoning_content"] = piece.value
        elif piece.kind == "call":
            delta["tool_calls"] = [piece.value.as_dict() | {"index": self._calls}]
            self._calls += 1
        return {"delta": delta, "logprobs": self._logprobs()}

    def whole(self) -> Json:
        message = self._generation.completion().message
        only_calls = {"content": None} if "tool_calls" in message and not message["content"] else {}
        return {"message": message | only_calls, "logprobs": self._logprobs()}


class _TextChoice(_Choice):
    def __init__(self, generation: Generation, tokenizer: Tokenizer, echo: bool, scoring: Scoring | None) -> None:
        super().__init__(generation, tokenizer)
        self._prompt_length = generation.prompt_length if echo else 0
        self._echo = echo
        self._scoring = scoring
        self._offsets = TextOffsets(tokenizer, starts_text=echo)

    def _top(self, entry: TokenLogprob) -> dict[str, float]:
        top: dict[str, float] = {}
        for token, value in [*entry.top, entry[:2]]:
            top.setdefault(self._spelling(token), max(value, _LEAST_LOGPROB))
        return top

    def _logprobs(self, first: Sequence[int], entries: Sequence[TokenLogprob]) -> Json:
        """`first` has the first token of the prompt, if that is echoed. It has no log-probability."""
        tokens = [*first, *(entry.token for entry in entries)]
        unknown = [None] * len(first)
        return {
            "tokens": [self._spelling(token) for token in tokens],
            "token_logprobs": [*unknown, *(max(entry.logprob, _LEAST_LOGPROB) for entry in entries)],
            "top_logprobs": itertools.chain(unknown, map(self._top, entries)),
            "text_offset": [self._offsets.push(token) for token in tokens],
        }

    def delta(self, piece: Piece) -> Json:
        prompt = self._generation.history[: self._prompt_length]
        self._prompt_length = 0
        text = self._tokenizer.text_of(prompt) + piece.value
        if self._generation.logprobs is None:
            return {"text": text, "logprobs": None}
        scored = [each.logprob for each in self._scoring.outputs if each.logprob] if prompt and self._scoring else []
        # Those who score a prompt drop the last entry unseen, so it must be there even if it ends the text.
        return {"text": text, "logprobs": self._logprobs(prompt[:1], [*scored, *self._new_logprobs(self._echo)])}


def scorings_for(body: object, generations: Sequence[Generation]) -> list[Scoring]:
    """One for each prompt, where its own tokens' log-probabilities are wanted."""
    if not (isinstance(body, CompletionRequest) and body.echo and body.logprobs is not None):
        return []
    scorings = []
    for generation in generations[:: body.choices]:
        scoring = Scoring(generation.history[:], 1, body.logprobs, generation.salt)
        scoring.lora = generation.lora
        scorings.append(scoring)
    return scorings


class ChoicesReply(Reply):
    last_line = "data: [DONE]\n\n"

    def __init__(self, body: ChoicesRequest, job: Job, model: str, tokenizer: Tokenizer) -> None:
        super().__init__(job)
        self._body = body
        self._is_chat = isinstance(body, ChatRequest)
        prefix = "chatcmpl" if self._is_chat else "cmpl"
        chat_kind = "chat.completion.chunk" if body.stream else "chat.completion"
        self._head = {
            "id": f"{prefix}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": model,
            "object": chat_kind if self._is_chat else "text_completion",
        }
        echoes = isinstance(body, CompletionRequest) and bool(body.echo)
        self.has_large_events = echoes or any(each.logprobs is not None for each in job.generations)
        self._choices = [
            _TextChoice(each, tokenizer, echoes, job.scorings[index // body.choices] if job.scorings else None)
            if isinstance(body, CompletionRequest)
            else _ChatChoice(each, tokenizer)
            for index, each in enumerate(job.generations)
        ]

    def _usage(self) -> Json:
        prompt, cached, new = self.job.usage
        counts = {"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new}
        return {"usage": counts | {"prompt_tokens_details": {"cached_tokens": cached}}}

    def _chunk(self, index: int, content: Json, reason: str | None = None) -> Json:
        return self._head | {"choices": iter([{"index": index, **content, "finish_reason": reason}])}

    def line(self, body: Json, text: str) -> str:
        return f"data: {text}\n\n"

    def opening(self) -> Iterator[Json]:
        for index in range(len(self._choices) if self._is_chat else 0):
            yield self._chunk(index, {"delta": {"role": "assistant", "content": ""}, "logprobs": None})

    def translate(self, event: Event) -> Iterator[Json]:
        if isinstance(event, Wrote):
            yield self._chunk(event.choice, self._choices[event.choice].delta(event.piece))
        elif isinstance(event, Ended):
            yield self._chunk(event.choice, self._choices[event.choice].delta(Piece("text", "")), event.reason)

    def closing(self) -> Iterator[Json]:
        if self._body.stream_options and self._body.stream_options.include_usage:
            yield self._head | {"choices": []} | self._usage()

    def failure(self, error: RequestError) -> Json:
        return error.body

    def whole_body(self) -> Json:
        self.job.require_success()
        choices = (
            {"index": index, **choice.whole(), "finish_reason": generation.finish_reason}
            for index, (choice, generation) in enumerate(zip(self._choices, self.job.generations, strict=True))
        )
        return self._head | {"choices": choices} | self._usage()
