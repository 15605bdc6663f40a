"""The reply of /v1/responses. The whole one is what the last of its events holds."""

import secrets
import time
from collections.abc import AsyncIterator, Iterator
from typing import Any

from starlette.concurrency import run_in_threadpool

from gpuffn.serve.json_text import json_text, server_sent
from gpuffn.serve.protocol import RequestError
from gpuffn.serve.response_requests import ResponsesRequest
from gpuffn.serve.worker import Job
from gpuffn.text.replies import Piece
from gpuffn.text.tools import ToolCall

Json = dict[str, Any]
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


def _event(name: str, /, **fields: Any) -> Json:
    return {"type": f"response.{name}", **fields}


async def _sent(event: Json, number: int) -> str:
    event = event | {"sequence_number": number}
    if "response" in event:  # It repeats the request's instructions and tools, which may be large.
        return await run_in_threadpool(server_sent, event, event["type"])
    return server_sent(event, event["type"])


class ResponsesReply:
    def __init__(self, body: ResponsesRequest, job: Job, model: str) -> None:
        self._job = job
        self._output: list[Json] = []
        self._open: tuple[str, Json, list[str]] | None = None
        """The kind of the item that is being written, that item, and its text so far."""
        self._toolbox = body.toolbox
        self._head = body.echo() | {
            "id": f"resp_{secrets.token_hex(12)}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "store": False,
        }

    def _response(self, status: str, **fields: Any) -> Json:
        unset = dict.fromkeys(["error", "incomplete_details", "usage"])
        return self._head | unset | {"status": status, "output": list(self._output), **fields}

    def _place(self, item: Json) -> Json:
        return {"item_id": item["id"], "output_index": len(self._output)}

    def _begin(self, item: Json, **fields: Any) -> Json:
        return _event(
            "output_item.added", output_index=len(self._output), item=item | {"status": "in_progress", **fields}
        )

    def _finish(self, item: Json, status: str = "completed") -> Json:
        self._output.append(item | {"status": status})
        return _event("output_item.done", output_index=len(self._output) - 1, item=self._output[-1])

    def _close(self, status: str = "completed") -> Iterator[Json]:
        if self._open:
            kind, item, texts = self._open
            self._open = None
            part = _ITEMS[kind][2] | {"text": "".join(texts)}
            place = self._place(item) | {"content_index": 0}
            yield _event(f"{part['type']}.done", **place, text=part["text"], logprobs=[])
            yield _event("content_part.done", **place, part=part)
            yield self._finish(item | {"content": [part]}, status)

    def _call(self, call: ToolCall) -> Iterator[Json]:
        item = self._toolbox.item(call)
        prefix, key = _CALLS[item["type"]]
        item["id"] = f"{prefix}_{secrets.token_hex(12)}"
        if key:
            name = f"{item['type']}_{key}"
            yield self._begin(item | {key: ""})
            yield _event(f"{name}.delta", **self._place(item), delta=item[key])
            yield _event(f"{name}.done", **self._place(item), name=item["name"], **{key: item[key]})
        else:
            yield self._begin(item)
        yield self._finish(item)

    def _take(self, piece: Piece) -> Iterator[Json]:
        if self._open and self._open[0] != piece.kind:
            yield from self._close()
        if piece.kind == "call":
            yield from self._call(piece.value)
            return
        prefix, item, part = _ITEMS[piece.kind]
        if not self._open:
            self._open = piece.kind, (item := item | {"id": f"{prefix}_{secrets.token_hex(12)}"}), []
            yield self._begin(item, content=[])
            yield _event("content_part.added", **self._place(item), content_index=0, part=part | {"text": ""})
        self._open[2].append(piece.value)
        yield _event(
            f"{part['type']}.delta", **self._place(self._open[1]), content_index=0, delta=piece.value, logprobs=[]
        )

    def _usage(self) -> Json:
        prompt, cached, new = self._job.usage()
        return {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": prompt - cached},
            "output_tokens": new,
            "output_tokens_details": {"reasoning_tokens": self._job.generations[0].reasoning_tokens},
            "total_tokens": prompt + new,
        }

    async def _events(self) -> AsyncIterator[Json]:
        for name in ("created", "in_progress"):
            yield _event(name, response=self._response("in_progress"))
        async for _, pieces in self._job.pieces():
            for event in (event for piece in pieces for event in self._take(piece)):
                yield event
        is_cut = self._job.finish_reasons() == ["length"]
        for event in self._close(status := "incomplete" if is_cut else "completed"):
            yield event
        details = {"reason": "max_output_tokens"} if is_cut else None
        yield _event(status, response=self._response(status, incomplete_details=details, usage=self._usage()))

    async def whole(self) -> str:
        async for event in self._events():
            response: Json = event.get("response", {})
        return await run_in_threadpool(json_text, response)

    async def events(self) -> AsyncIterator[str]:
        number = 0
        try:
            async for event in self._events():
                yield await _sent(event, number)
                number += 1
        except RequestError as error:
            failure = {"code": "server_error", "message": str(error)}
            yield await _sent(_event("failed", response=self._response("failed", error=failure)), number)
