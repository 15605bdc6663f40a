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

from gpuffn.engine.model import Model
from gpuffn.errors import ArgumentError, Error
from gpuffn.serve.access import Access, read_body
from gpuffn.serve.protocol import ChatRequest, CompletionRequest, GenerationRequest, RequestError
from gpuffn.serve.replies import Reply
from gpuffn.serve.worker import Job, Worker


def create_app(model: Model, name: str, access: Access, worker: Worker) -> FastAPI:
    with contextlib.suppress(Error):  # the first schema reads the whole vocabulary, which would stall every client
        model.prepare([0], {"schema": {}})
    body_limit, watchers = max(1 << 20, 64 * model.context), set[asyncio.Task[None]]()
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "gpuffn"}

    @contextlib.asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        with worker:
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
        worker.require_room(len(prompts))
        try:
            generations = [await run_in_threadpool(model.prepare, prompt, options, text=True) for prompt in prompts]
            job = worker.submit(generations)
        except RequestError:
            raise
        except Error as error:
            code = error.code if isinstance(error, ArgumentError) else None
            raise RequestError(400, str(error).replace(model.name, name), code=code) from error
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
        state = {"status": "failing" if worker.has_lost_its_device else "ok", "sequences": worker.sequences}
        return JSONResponse(state, 503 if worker.has_lost_its_device else 200)

    return app
