"""The routes."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException

from gpuffn import checks
from gpuffn.engine.model import Model
from gpuffn.errors import Error
from gpuffn.serve.access import Access, read_body
from gpuffn.serve.engine import Engine, Job
from gpuffn.serve.protocol import ChatRequest, CompletionRequest, GenerationRequest, RequestError
from gpuffn.serve.replies import Reply


def create_app(model: Model, name: str, access: Access, slots: int, queue: int) -> FastAPI:
    """`slots` sequences run at once, and `queue` more may wait."""
    engine = Engine(model.make_scheduler(slots, model.context), checks.integer("queue", queue, 0))
    body_limit, watchers = max(1 << 20, 64 * model.context), set[asyncio.Task[None]]()
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "gpuffn"}

    @contextlib.asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        with engine:
            yield

    app = FastAPI(lifespan=lifespan, openapi_url=None, dependencies=[Depends(access.check_host)])
    keyed = [Depends(access.check_key)]

    @app.exception_handler(RequestError)
    async def refuse(request: Request, error: RequestError) -> Response:
        return error.response()

    @app.exception_handler(HTTPException)
    async def refuse_route(request: Request, error: HTTPException) -> Response:
        return RequestError(error.status_code, error.detail).response()

    async def cancel_when_the_client_leaves(request: Request, job: Job) -> None:
        try:
            while (await request.receive())["type"] != "http.disconnect":  # which also follows the end of the response
                pass
        finally:
            job.cancel()

    async def complete(request: Request, kind: type[GenerationRequest]) -> Response:
        body = kind.parse(await read_body(request, body_limit))
        prompts, options = body.prompts(), body.options()
        engine.require_room(len(prompts))
        try:
            generations = [await run_in_threadpool(model.prepare, prompt, options, text=True) for prompt in prompts]
        except Error as error:
            code = "context_length_exceeded" if "must fit the context" in str(error) else None
            raise RequestError(400, str(error).replace(model.name, name), code=code) from error
        job = engine.submit(generations)
        watchers.add(watcher := asyncio.create_task(cancel_when_the_client_leaves(request, job)))
        watcher.add_done_callback(watchers.discard)
        reply = Reply(job, name, kind is ChatRequest)
        if not body.stream:
            return JSONResponse(await reply.whole())
        events = reply.events(bool(body.stream_options and body.stream_options.include_usage))
        return StreamingResponse(events, media_type="text/event-stream", headers={"Cache-Control": "no-cache"})

    @app.post("/v1/chat/completions", dependencies=keyed)
    async def chat_completions(request: Request) -> Response:
        return await complete(request, ChatRequest)

    @app.post("/v1/completions", dependencies=keyed)
    async def completions(request: Request) -> Response:
        return await complete(request, CompletionRequest)

    @app.get("/v1/models", dependencies=keyed)
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [card]}

    @app.get("/v1/models/{wanted:path}", dependencies=keyed)
    async def one_model(wanted: str) -> dict[str, Any]:
        if wanted != name:
            raise RequestError(404, f"This server has only the model {name!r}", "model", "model_not_found")
        return card

    @app.get("/health")
    async def health() -> Response:
        state = {"status": "ok" if engine.is_healthy else "failing", "sequences": engine.sequences}
        return JSONResponse(state, 200 if engine.is_healthy else 503)

    return app
