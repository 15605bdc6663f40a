"""The reply of /v1/responses. The whole one is what the last of its events holds."""

import itertools
import secrets
import time
from collections.abc import Iterator
from typing import Any

from gpuffn.serve.events import Closed, Ended, Event, Opened, Wrote
from gpuffn.serve.job import Job
from gpuffn.serve.json_text import Json
from gpuffn.serve.protocol import RequestError
from gpuffn.serve.reply import Reply
from gpuffn.serve.response_requests import ResponsesRequest
from gpuffn.text.tokenizer import Tokenizer
from gpuffn.text.tools import ToolCall

_ITEMS: dict[str, tuple[str, Json, Json]] = {
    "text": (
        "msg",
        {"type": "message", "role": "assistant"},
        {"type": "output_text", "annotations": [], "logprobs": []},
    ),
    "reasoning": ("rs", {"type": "reasoning", "summary": []}, {"type": "reasoning_text"}),
}
"""For each kind of piece: how the id of its item starts, that item, and the one part in it."""
_CALLS = {
    "function_call": ("fc", "arguments"),
    "custom_tool_call": ("ctc", "input"),
    "tool_search_call": ("tsc", None),
}
"""For each type of call: how the id of its item starts, and the key of the text that its events carry, if any."""


class ResponsesReply(Reply):
    def __init__(self, body: ResponsesRequest, job: Job, model: str, tokenizer: Tokenizer) -> None:
        super().__init__(job)
        self._numbers = itertools.count()
        self._output: list[Json] = []
        self._item: Json = {}
        """The message or the reasoning that is being written."""
        self._toolbox = body.toolbox
        self._head = body.echo() | {
            "id": f"resp_{secrets.token_hex(12)}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "store": False,
        }

    def _event(self, name: str, /, **fields: Any) -> Json:
        return {"type": f"response.{name}", **fields, "sequence_number": next(self._numbers)}

    def _part_event(self, name: str, /, **fields: Any) -> Json:
        return self._event(name, **self._place(self._item), content_index=0, **fields)

    def _response(self, status: str, **fields: Any) -> Json:
        unset = dict.fromkeys(["error", "incomplete_details", "usage"])
        return self._head | unset | {"status": status, "output": list(self._output), **fields}

    def _place(self, item: Json) -> Json:
        return {"item_id": item["id"], "output_index": len(self._output)}

    def _begin(self, item: Json, **fields: Any) -> Json:
        return self._event(
            "output_item.added", output_index=len(self._output), item=item | {"status": "in_progress", **fields}
        )

    def _finish(self, item: Json, status: str = "completed") -> Json:
        self._output.append(item | {"status": status})
        return self._event("output_item.done", output_index=len(self._output) - 1, item=self._output[-1])

    def _call(self, call: ToolCall) -> Iterator[Json]:
        item = self._toolbox.item(call)
        prefix, key = _CALLS[item["type"]]
        item["id"] = f"{prefix}_{secrets.token_hex(12)}"
        if key:
            name = f"{item['type']}_{key}"
            yield self._begin(item | {key: ""})
            yield self._event(f"{name}.delta", **self._place(item), delta=item[key])
            yield self._event(f"{name}.done", **self._place(item), name=item["name"], **{key: item[key]})
        else:
            yield self._begin(item)
        yield self._finish(item)

    def _usage(self) -> Json:
        prompt, cached, new = self.job.usage
        return {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": prompt - cached},
            "output_tokens": new,
            "output_tokens_details": {"reasoning_tokens": self.job.generations[0].reasoning_tokens},
            "total_tokens": prompt + new,
        }

    def _last_response(self) -> Json:
        if self.job.generations[0].finish_reason == "length":
            return self._response("incomplete", incomplete_details={"reason": "max_output_tokens"}, usage=self._usage())
        return self._response("completed", usage=self._usage())

    def opening(self) -> Iterator[Json]:
        for name in ("created", "in_progress"):
            yield self._event(name, response=self._response("in_progress"))

    def translate(self, event: Event) -> Iterator[Json]:
        match event:
            case Opened(kind=kind):
                prefix, item, part = _ITEMS[kind]
                self._item = item | {"id": f"{prefix}_{secrets.token_hex(12)}"}
                yield self._begin(self._item, content=[])
                yield self._part_event("content_part.added", part=part | {"text": ""})
            case Wrote(piece=("call", call)):
                yield from self._call(call)
            case Wrote(piece=(kind, text)):
                yield self._part_event(f"{_ITEMS[kind][2]['type']}.delta", delta=text, logprobs=[])
            case Closed(kind=kind, text=text, is_cut=is_cut):
                part = _ITEMS[kind][2] | {"text": text}
                yield self._part_event(f"{part['type']}.done", text=text, logprobs=[])
                yield self._part_event("content_part.done", part=part)
                yield self._finish(self._item | {"content": [part]}, "incomplete" if is_cut else "completed")
            case Ended():
                response = self._last_response()
                yield self._event(response["status"], response=response)

    def failure(self, error: RequestError) -> Json:
        failure = {"code": "server_error", "message": str(error)}
        return self._event("failed", response=self._response("failed", error=failure))

    def whole_body(self) -> Json:
        self.translate_all()
        return self._last_response()
