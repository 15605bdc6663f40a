"""What a request goes through: its body, its model's queue, and its reply.

Whatever takes longer for a larger body or reply runs in a thread, so that the event loop serves other clients.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from fastapi import Request, Response
from fastapi.responses import StreamingResponse
from starlette.concurrency import run_in_threadpool

from gpuffn.engine.generation import Generation
from gpuffn.engine.request import Scoring
from gpuffn.errors import ArgumentError, Error
from gpuffn.llm.encoder import Encoder
from gpuffn.llm.model import Model
from gpuffn.serve import embeddings, tokens
from gpuffn.serve.access import Access, read_body
from gpuffn.serve.catalog import Catalog, Choice
from gpuffn.serve.completions import scorings_for
from gpuffn.serve.job import Job, Usage
from gpuffn.serve.json_text import json_text
from gpuffn.serve.message_requests import CountRequest
from gpuffn.serve.metrics import Metrics
from gpuffn.serve.pool import Lease, Pool
from gpuffn.serve.protocol import GenerationRequest, ModelRequest, RequestError
from gpuffn.serve.reply import Reply
from gpuffn.serve.residents import Resident

B = TypeVar("B", bound=ModelRequest)
G = TypeVar("G", bound=GenerationRequest)
_IMAGE_BYTES = 64 << 20


@contextlib.contextmanager
def _refusing(choice: Choice) -> Iterator[None]:
    """A request that the model does not take is the client's fault."""
    try:
        yield
    except RequestError:
        raise
    except Error as error:
        code = error.code if isinstance(error, ArgumentError) else None
        raise RequestError(400, choice.entry.public(str(error)), code=code) from error


async def _disconnection(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":  # That also follows the end of the response.
        pass


async def _resident(request: Request, lease: Lease) -> Resident:
    """Wait for the model, for as long as the client does."""
    if not lease.granted.done():
        leaving = asyncio.create_task(_disconnection(request))
        either: list[asyncio.Future[Any]] = [lease.granted, leaving]
        try:
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        finally:
            leaving.cancel()
    if not lease.granted.done():
        raise RequestError(400, "The client left")
    return lease.granted.result()


def _prepare(
    model: Model, lora: str | None, body: GenerationRequest, sequences: list[tuple[Any, dict[str, Any]]]
) -> tuple[list[Generation], list[Scoring]]:
    generations = [model.prepare(prompt, options | {"lora": lora}, text=True) for prompt, options in sequences]
    scorings = scorings_for(body, generations)
    if not any(body.user_names):
        # Requests that name no user may be anyone's, so none may learn a part of another's message from the cache.
        for each in [*generations, *scorings]:
            each.message_ends = model.tokenizer_for(lora).special_spellings
    return generations, scorings


def _summary(choice: Choice, body: GenerationRequest, job: Job) -> str:
    summary = "{}, {} tokens in, {} of them cached, {} out".format(choice.name, *job.usage)
    return summary + "".join(f", without the hosted tool {kind}" for kind in body.left_out)


async def _json_response(body: dict[str, Any]) -> Response:
    return Response(await run_in_threadpool(json_text, body), media_type="application/json")


class Routes:
    def __init__(self, catalog: Catalog, pool: Pool, access: Access, metrics: Metrics, truncate: bool) -> None:
        """`truncate` is the default of that field."""
        self._catalog = catalog
        self._pool = pool
        self._access = access
        self._metrics = metrics
        self._truncate = truncate
        self._watchers: set[asyncio.Task[None]] = set()
        # A body names its model, so it is read up to the most that any model takes.
        limits = (64 * entry.context for entry in catalog.entries if entry.task == "generate")
        self._body_bytes = max([1 << 20, *limits])
        if any(entry.sees_images for entry in catalog.entries):
            self._body_bytes += _IMAGE_BYTES

    async def _read(self, request: Request, kind: type[B], task: str | None, limit: int) -> tuple[B, Choice]:
        if task:
            self._catalog.require(task)
        body = await run_in_threadpool(kind.parse, await read_body(request, limit))
        return body, self._catalog.choose(body.model, task)

    def _cancel_when_the_client_leaves(self, request: Request, job: Job) -> None:
        watcher = asyncio.create_task(_disconnection(request))
        self._watchers.add(watcher)
        watcher.add_done_callback(self._watchers.discard)
        watcher.add_done_callback(lambda _: job.cancel())

    async def _start(self, request: Request, body: GenerationRequest, choice: Choice) -> tuple[Job, Model]:
        arrived_at = time.perf_counter()
        lease = self._pool.lease(choice.entry, body.prompt_count * body.choices)

        def when_over() -> None:
            lease.release()
            self._metrics.count_tokens(choice.name, job.usage)
            if job.first_token_at is not None:
                self._metrics.time_first_token(choice.name, job.first_token_at - arrived_at)

        try:
            with _refusing(choice):
                sequences = await run_in_threadpool(body.sequences, await self._access.check_key(request))
                resident = await _resident(request, lease)
                model = resident.model
                assert isinstance(model, Model) and resident.worker
                requests = await run_in_threadpool(_prepare, model, choice.lora, body, sequences)
                job = Job(*requests, choices=body.choices, streams=bool(body.stream), when_over=when_over)
                self._pool.require_running()
                resident.worker.submit(job)
        except BaseException:
            lease.release()
            raise
        return job, model

    async def generate(self, request: Request, kind: type[G], reply_kind: Callable[..., Reply]) -> Response:
        body, choice = await self._read(request, kind, "generate", self._body_bytes)
        job, model = await self._start(request, body, choice)
        request.state.summary = lambda: _summary(choice, body, job)
        self._cancel_when_the_client_leaves(request, job)
        reply = await run_in_threadpool(reply_kind, body, job, choice.name, model.tokenizer_for(choice.lora))
        if not body.stream:
            return Response(await reply.whole(), media_type="application/json")
        return StreamingResponse(reply.stream(), media_type="text/event-stream", headers={"Cache-Control": "no-cache"})

    async def _ask(self, request: Request, choice: Choice, question: Callable[[Any], dict[str, Any]]) -> Response:
        """Answer a request that needs its model, but no step of it."""
        lease = self._pool.lease(choice.entry, 1)
        try:
            model = (await _resident(request, lease)).model
            with _refusing(choice):
                return await _json_response(await run_in_threadpool(question, model))
        finally:
            lease.release()

    async def count_tokens(self, request: Request) -> Response:
        body, choice = await self._read(request, CountRequest, "generate", self._body_bytes)
        key = await self._access.check_key(request)

        def count(model: Model) -> dict[str, Any]:
            ((messages, options),) = body.sequences(key)
            return {"input_tokens": model.count_tokens(messages, **options, lora=choice.lora)}

        return await self._ask(request, choice, count)

    async def tokenize(self, request: Request, kind: type[tokens.TokenizerRequest]) -> Response:
        body, choice = await self._read(request, kind, None, tokens.BODY_BYTES)

        def answer(model: Model | Encoder) -> dict[str, Any]:
            return body.answer(model.tokenizer_for(choice.lora) if isinstance(model, Model) else model.tokenizer)

        return await self._ask(request, choice, answer)

    async def encode(self, request: Request, task: str, kind: type[embeddings.EncoderRequest]) -> Response:
        body, choice = await self._read(request, kind, task, embeddings.BODY_BYTES)

        async def check() -> None:
            self._pool.require_running()
            if await request.is_disconnected():
                raise RequestError(400, "The client left")

        lease = self._pool.lease(choice.entry, 1)
        try:
            resident = await _resident(request, lease)
            encoder = resident.model
            assert isinstance(encoder, Encoder)
            with _refusing(choice):
                texts = await run_in_threadpool(body.texts, encoder, self._truncate)
            results = await embeddings.run_in_turns(encoder, texts, body.width, resident.turn, check)
        except Error as error:
            raise RequestError.from_failure(error) from error
        finally:
            lease.release()
        count = sum(len(text.ids) for text in texts)
        request.state.summary = lambda: f"{choice.name}, {count} tokens in"
        self._metrics.count_tokens(choice.name, Usage(count, 0, 0))
        usage = {"prompt_tokens": count, "total_tokens": count}
        return await _json_response(body.answer(results) | {"model": choice.name, "usage": usage})
