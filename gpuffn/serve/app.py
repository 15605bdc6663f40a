"""The routes."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Iterator, Mapping
from typing import Any, NamedTuple

from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException

from gpuffn.engine.generation import Generation
from gpuffn.engine.request import Scoring
from gpuffn.errors import ArgumentError, Error
from gpuffn.llm.encoder import Encoder
from gpuffn.llm.loaded import Loaded
from gpuffn.llm.model import Model
from gpuffn.serve.access import Access, read_body
from gpuffn.serve.completion_requests import ChatRequest, CompletionRequest
from gpuffn.serve.completions import ChoicesReply, scorings_for
from gpuffn.serve.embeddings import BODY_BYTES, EmbeddingsRequest, EncoderRequest, RerankRequest, run_in_turns
from gpuffn.serve.json_text import json_text
from gpuffn.serve.log import RequestLog
from gpuffn.serve.protocol import GenerationRequest, RequestError
from gpuffn.serve.response_requests import ResponsesRequest
from gpuffn.serve.responses import ResponsesReply
from gpuffn.serve.worker import Job, Worker

_IMAGE_BYTES = 64 << 20
_ADVICE = {
    "generate": "Its model is an encoder.",
    "embed": "Start it with --embedding-model.",
    "rerank": "Start it with --rerank-model.",
}


class Served(NamedTuple):
    name: str
    model: Loaded

    @contextlib.contextmanager
    def refusing(self) -> Iterator[None]:
        """A request that the model does not take is the client's fault. The model's path stays private."""
        try:
            yield
        except RequestError:
            raise
        except Error as error:
            code = error.code if isinstance(error, ArgumentError) else None
            raise RequestError(400, str(error).replace(self.model.name, self.name), code=code) from error


async def _cancel_when_the_client_leaves(request: Request, job: Job) -> None:
    try:
        while (await request.receive())["type"] != "http.disconnect":  # which also follows the end of the response
            pass
    finally:
        job.cancel()


def _body_limit(model: Model) -> int:
    return max(1 << 20, 64 * model.context) + (_IMAGE_BYTES if model.sees_images else 0)


def _prepare(
    model: Model, body: GenerationRequest, sequences: list[tuple[Any, dict[str, Any]]]
) -> tuple[list[Generation], list[Scoring]]:
    generations = [model.prepare(prompt, options, text=True) for prompt, options in sequences]
    scorings = scorings_for(body, generations)
    if not any(body.user_names):
        # Requests that name no user may be anyone's, so none may learn a part of another's message from the cache.
        for each in [*generations, *scorings]:
            each.message_ends = model.tokenizer.special_spellings
    return generations, scorings


def _summary(body: GenerationRequest, job: Job) -> str:
    summary = "{} tokens in, {} of them cached, {} out".format(*job.usage(body.choices))
    left_out = sorted(body.toolbox.left_out) if isinstance(body, ResponsesRequest) else []
    return summary + "".join(f", without the hosted tool {kind}" for kind in left_out)


class _Routes:
    """Whatever takes longer for a larger body or reply runs in a thread, so that the event loop serves other clients."""

    def __init__(self, models: Mapping[str, Served], access: Access, worker: Worker, truncate: bool) -> None:
        self._truncate = truncate
        self._turns = {task: asyncio.Lock() for task in models}
        self._models = models
        self._access = access
        self._worker = worker
        self._watchers: set[asyncio.Task[None]] = set()
        self._created = int(time.time())

    def _served(self, task: str) -> Served:
        if task not in self._models:
            raise RequestError(
                404, f"This server has no model that can {task}. {_ADVICE[task]}", code="model_not_found"
            )
        return self._models[task]

    async def generate(
        self, request: Request, kind: type[ChatRequest | CompletionRequest | ResponsesRequest]
    ) -> Response:
        served = self._served("generate")
        name, model = served
        assert isinstance(model, Model)
        body: ChatRequest | CompletionRequest | ResponsesRequest
        body = await run_in_threadpool(kind.parse, await read_body(request, _body_limit(model)))
        self._worker.require_room(body.prompt_count * body.choices)
        with served.refusing():
            sequences = await run_in_threadpool(body.sequences, await self._access.check_key(request))
            job = self._worker.submit(*await run_in_threadpool(_prepare, model, body, sequences))
        request.state.summary = lambda: _summary(body, job)
        watcher = asyncio.create_task(_cancel_when_the_client_leaves(request, job))
        self._watchers.add(watcher)
        watcher.add_done_callback(self._watchers.discard)
        reply: ResponsesReply | ChoicesReply
        if isinstance(body, ResponsesRequest):
            reply = await run_in_threadpool(ResponsesReply, body, job, name)
        else:
            reply = ChoicesReply(body, job, name, model.tokenizer)
        if not body.stream:
            return Response(await reply.whole(), media_type="application/json")
        return StreamingResponse(reply.events(), media_type="text/event-stream", headers={"Cache-Control": "no-cache"})

    async def encode(self, request: Request, task: str, kind: type[EncoderRequest]) -> Response:
        served = self._served(task)
        name, encoder = served
        assert isinstance(encoder, Encoder)

        async def check() -> None:
            self._worker.require_room(0)
            if await request.is_disconnected():
                raise RequestError(400, "The client left")

        body = await run_in_threadpool(kind.parse, await read_body(request, BODY_BYTES))
        with self._worker.place():
            with served.refusing():
                texts = await run_in_threadpool(body.texts, encoder, self._truncate)
            try:
                results = await run_in_turns(encoder, texts, body.width, self._turns[task], check)
            except Error as error:
                raise RequestError.from_failure(error) from error
        tokens = sum(len(text.ids) for text in texts)
        request.state.summary = lambda: f"{tokens} tokens in"
        answer = body.answer(results) | {"model": name, "usage": {"prompt_tokens": tokens, "total_tokens": tokens}}
        return Response(await run_in_threadpool(json_text, answer), media_type="application/json")

    def cards(self) -> dict[str, Any]:
        card = {"object": "model", "created": self._created, "owned_by": "gpuffn"}
        return {name: {"id": name, **card, "max_model_len": model.context} for name, model in self._models.values()}


def create_app(models: Mapping[str, Served], access: Access, worker: Worker, truncate: bool = False) -> FastAPI:
    """`models` has one for some of "generate", "embed" and "rerank". `truncate` is the default of that field."""
    for _, model in models.values():
        with contextlib.suppress(Error):  # the first schema reads the whole vocabulary, which would stall every client
            if isinstance(model, Model):
                model.prepare([0], {"schema": {}})

    @contextlib.asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        with worker:
            yield

    app = FastAPI(lifespan=lifespan, openapi_url=None, dependencies=[Depends(access.check_host)])
    app.add_middleware(RequestLog)
    routes = _Routes(models, access, worker, truncate)
    keyed = [Depends(access.check_key)]

    @app.exception_handler(RequestError)
    async def refuse(request: Request, error: RequestError) -> Response:
        # Not its message, which may quote the request.
        request.state.summary = lambda: str(error.body["error"]["code"] or error.body["error"]["type"])
        return error.response()

    @app.exception_handler(HTTPException)
    async def refuse_route(request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}: {request.method} {request.scope['path']!r:.100}"
        return await refuse(request, RequestError(error.status_code, message, code="unknown_url"))

    @app.post("/v1/chat/completions", dependencies=keyed)
    async def chat_completions(request: Request) -> Response:
        return await routes.generate(request, ChatRequest)

    @app.post("/v1/completions", dependencies=keyed)
    async def completions(request: Request) -> Response:
        return await routes.generate(request, CompletionRequest)

    @app.post("/v1/responses", dependencies=keyed)
    async def responses(request: Request) -> Response:
        return await routes.generate(request, ResponsesRequest)

    @app.post("/v1/embeddings", dependencies=keyed)
    async def embeddings(request: Request) -> Response:
        return await routes.encode(request, "embed", EmbeddingsRequest)

    @app.post("/v1/rerank", dependencies=keyed)
    async def rerank(request: Request) -> Response:
        return await routes.encode(request, "rerank", RerankRequest)

    @app.get("/v1/models", dependencies=keyed)
    async def all_models() -> dict[str, Any]:
        return {"object": "list", "data": list(routes.cards().values())}

    @app.get("/v1/models/{wanted:path}", dependencies=keyed)
    async def one_model(wanted: str) -> Any:
        if wanted not in (cards := routes.cards()):
            raise RequestError(404, f"This server has only {', '.join(map(repr, cards))}", "model", "model_not_found")
        return cards[wanted]

    @app.get("/health")
    async def health() -> Response:
        state = {"status": "failing" if worker.has_lost_its_device else "ok", "sequences": worker.sequences}
        return JSONResponse(state, 503 if worker.has_lost_its_device else 200)

    return app
