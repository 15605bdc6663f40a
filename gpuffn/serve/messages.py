"""The reply of Anthropic's /v1/messages, and its errors."""

import json
import secrets
from collections.abc import Iterator

from gpuffn.serve.events import Closed, Ended, Event, Opened, Wrote
from gpuffn.serve.job import Job
from gpuffn.serve.json_text import Json
from gpuffn.serve.message_requests import MessagesRequest
from gpuffn.serve.protocol import RequestError
from gpuffn.serve.reply import Reply
from gpuffn.text.tokenizer import Tokenizer
from gpuffn.text.tools import ToolCall

_BLOCK_TYPES = {"text": "text", "reasoning": "thinking"}
# Anthropic signs its models' thinking, and some clients drop a block that has no signature. Ours is never checked.
_SIGNATURE = "unsigned"
_ERROR_TYPES = {401: "authentication_error", 404: "not_found_error", 413: "request_too_large"}
_ERROR_TYPES |= {429: "rate_limit_error", 500: "api_error", 503: "overloaded_error"}


def anthropics_error(error: RequestError) -> Json:
    message = str(error)
    if error.code == "context_length_exceeded":  # Agents shorten their history when they read these words.
        message = f"prompt is too long: {message}"
    return {
        "type": "error",
        "error": {"type": _ERROR_TYPES.get(error.status, "invalid_request_error"), "message": message},
    }


def _block(kind: str, text: str, signature: str) -> Json:
    name = _BLOCK_TYPES[kind]
    return {"type": name, name: text} | ({"signature": signature} if kind == "reasoning" else {})


class MessagesReply(Reply):
    def __init__(self, body: MessagesRequest, job: Job, model: str, tokenizer: Tokenizer) -> None:
        super().__init__(job)
        self._body = body
        self._head = {"id": f"msg_{secrets.token_hex(12)}", "type": "message", "role": "assistant", "model": model}
        self._content: list[Json] = []
        self._has_started = False
        self._shows_thinking = body.thinking is not None and body.thinks and body.thinking.display != "omitted"

    def _usage(self, new: int) -> Json:
        """Anthropic does not count the tokens that were read from the cache among the input's."""
        usage = self.job.usage
        cached = {"cache_read_input_tokens": usage.cached, "cache_creation_input_tokens": 0}
        return {"input_tokens": usage.prompt - usage.cached, "output_tokens": new, **cached}

    def _stop(self) -> Json:
        (generation,) = self.job.generations
        stop_string = None
        if generation.finish_reason == "tool_calls":
            reason = "tool_use"
        elif generation.finish_reason == "length":
            reason = (
                "max_tokens" if len(generation.tokens) >= self._body.max_tokens else "model_context_window_exceeded"
            )
        else:
            stop_string = generation.stop_string
            reason = "end_turn" if stop_string is None else "stop_sequence"
        return {"stop_reason": reason, "stop_sequence": stop_string}

    def _block_event(self, name: str, **fields: Json) -> Json:
        return {"type": f"content_block_{name}", "index": len(self._content), **fields}

    def _finish(self, block: Json) -> Json:
        event = self._block_event("stop")
        self._content.append(block)
        return event

    def _call(self, call: ToolCall) -> Iterator[Json]:
        block = {"type": "tool_use", "id": call.id, "name": call.name}
        arguments = json.dumps(call.arguments, ensure_ascii=False)
        yield self._block_event("start", content_block=block | {"input": {}})
        yield self._block_event("delta", delta={"type": "input_json_delta", "partial_json": arguments})
        yield self._finish(block | {"input": call.arguments})

    def translate(self, event: Event) -> Iterator[Json]:
        if not self._has_started:  # Only now is it known how much of the prompt was cached.
            self._has_started = True
            empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": self._usage(0)}
            yield {"type": "message_start", "message": self._head | empty}
        match event:
            case Opened(kind="reasoning") | Wrote(piece=("reasoning", _)) | Closed(kind="reasoning") if (
                not self._shows_thinking
            ):
                pass
            case Opened(kind=kind):
                yield self._block_event("start", content_block=_block(kind, "", ""))
            case Wrote(piece=("call", call)):
                yield from self._call(call)
            case Wrote(piece=(kind, text)):
                name = _BLOCK_TYPES[kind]
                yield self._block_event("delta", delta={"type": f"{name}_delta", name: text})
            case Closed(kind=kind, text=text):
                if kind == "reasoning":
                    yield self._block_event("delta", delta={"type": "signature_delta", "signature": _SIGNATURE})
                yield self._finish(_block(kind, text, _SIGNATURE))
            case Ended():
                yield {"type": "message_delta", "delta": self._stop(), "usage": self._usage(self.job.usage.new)}
                yield {"type": "message_stop"}

    def failure(self, error: RequestError) -> Json:
        return anthropics_error(error)

    def whole_body(self) -> Json:
        self.translate_all()
        return self._head | {"content": self._content, "usage": self._usage(self.job.usage.new)} | self._stop()
