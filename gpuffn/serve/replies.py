"""OpenAI's response bodies, whole and streamed."""

import json
import secrets
import time
from collections.abc import AsyncIterator
from typing import Any

from gpuffn.engine.generation import Completion
from gpuffn.errors import ArgumentError, Error
from gpuffn.serve.protocol import RequestError
from gpuffn.serve.worker import Job


def _event(body: object) -> str:
    return f"data: {json.dumps(body)}\n\n"


def _usage(completions: list[Completion]) -> dict[str, Any]:
    prompt, new = sum(each.stats.prompt_tokens for each in completions), sum(len(each.tokens) for each in completions)
    cached = {"cached_tokens": sum(each.stats.cached_tokens for each in completions)}
    return {
        "prompt_tokens": prompt,
        "completion_tokens": new,
        "total_tokens": prompt + new,
        "prompt_tokens_details": cached,
    }


class Reply:
    def __init__(self, job: Job, model: str, is_chat: bool) -> None:
        self._job, self._is_chat = job, is_chat
        self._head = {
            "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": model,
        }

    def _body(self, streamed: bool, *choices: tuple[int, str, str | None]) -> dict[str, Any]:
        kind = "text_completion" if not self._is_chat else "chat.completion.chunk" if streamed else "chat.completion"
        listed = []
        for index, text, reason in choices:
            message = {"content": text} if streamed and (text or reason) else {"role": "assistant", "content": text}
            content = {"delta" if streamed else "message": message} if self._is_chat else {"text": text}
            listed.append({"index": index, **content, "logprobs": None, "finish_reason": reason})
        return self._head | {"object": kind, "choices": listed}

    def _completions(self) -> list[Completion]:
        try:
            return [generation.completion() for generation in self._job.generations]
        except RequestError:
            raise
        except Exception as error:
            message = str(error) if isinstance(error, Error) else "The model failed. The server's log has the cause."
            raise RequestError(400 if isinstance(error, ArgumentError) else 500, message) from error

    async def whole(self) -> dict[str, Any]:
        async for _ in self._job.text():
            pass
        completions = self._completions()
        choices = [(index, each.text, each.finish_reason) for index, each in enumerate(completions)]
        return self._body(False, *choices) | {"usage": _usage(completions)}

    async def events(self, with_usage: bool) -> AsyncIterator[str]:
        if self._is_chat:
            yield _event(self._body(True, (0, "", None)))
        async for index, text in self._job.text():
            yield _event(self._body(True, (index, text, None)))
        try:
            completions = self._completions()
        except RequestError as error:
            yield _event(error.body)
            return
        for index, completion in enumerate(completions):
            yield _event(self._body(True, (index, "", completion.finish_reason)))
        if with_usage:
            yield _event(self._body(True) | {"usage": _usage(completions)})
        yield "data: [DONE]\n\n"
