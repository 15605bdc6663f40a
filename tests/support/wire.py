"""Replies as they are on the wire, held to the openai package's own types. Its client does not validate them."""

import json
import urllib.request

import pydantic
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent

_WHOLE = {"completions": Completion, "chat/completions": ChatCompletion, "responses": Response}
_STREAMED = {"completions": Completion, "chat/completions": ChatCompletionChunk, "responses": ResponseStreamEvent}
_ADAPTERS = {}


def _without_known_nulls(completion):
    """OpenAI itself sends these as null, although its type has no place for that."""
    completion = json.loads(json.dumps(completion))
    for choice in completion["choices"]:
        choice["finish_reason"] = choice["finish_reason"] or "stop"
        for column in (choice["logprobs"] or {}).values():
            if column[:1] == [None]:
                del column[0]
    return completion


def validated(server, route, **body):
    """The whole reply, or the list of its events."""
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"http://{server.host}/v1/{route}", json.dumps(body).encode(), headers)
    with urllib.request.urlopen(request) as reply:
        text = reply.read().decode()
    if body.get("stream"):
        kind = _STREAMED[route]
        parts = [json.loads(line.removeprefix("data: ")) for line in text.split("\n") if line.startswith("data: {")]
    else:
        kind = _WHOLE[route]
        parts = [json.loads(text)]
    if kind not in _ADAPTERS:
        _ADAPTERS[kind] = pydantic.TypeAdapter(kind)
    for part in parts:
        _ADAPTERS[kind].validate_python(_without_known_nulls(part) if kind is Completion else part)
    return parts if body.get("stream") else parts[0]


def validated_response(server, **body):
    reply = validated(server, "responses", **body)
    return reply[-1]["response"] if body.get("stream") else reply
