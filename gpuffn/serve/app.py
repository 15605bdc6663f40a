"""The server's paths, and the form of its errors."""

import contextlib
import datetime
import json
from collections.abc import AsyncIterator
from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.exceptions import HTTPException

from gpuffn.serve.access import Access
from gpuffn.serve.catalog import Catalog, Choice
from gpuffn.serve.completion_requests import ChatRequest, CompletionRequest
from gpuffn.serve.completions import ChoicesReply
from gpuffn.serve.embeddings import EmbeddingsRequest, RerankRequest
from gpuffn.serve.log import RequestLog
from gpuffn.serve.message_requests import MessagesRequest
from gpuffn.serve.messages import MessagesReply, anthropics_error
from gpuffn.serve.metrics import Metrics
from gpuffn.serve.pool import Pool
from gpuffn.serve.protocol import RequestError
from gpuffn.serve.response_requests import ResponsesRequest
from gpuffn.serve.responses import ResponsesReply
from gpuffn.serve.routes import Routes
from gpuffn.serve.tokens import DetokenizeRequest, TokenizeRequest

_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {request.scope['path']!r:.100}"
        error = RequestError(error.status_code, message, code="unknown_url")
    assert isinstance(error, RequestError)
    summary = error.code or error.body["error"]["type"]  # Its message may quote the request, so that is not logged.
    request.state.summary = lambda: summary
    is_anthropics = request.scope["path"].startswith("/v1/messages") or "anthropic-version" in request.headers
    body = anthropics_error(error) if is_anthropics else error.body
    return Response(json.dumps(body), error.status, _ERROR_HEADERS.get(error.status), "application/json")


def _card(choice: Choice, pool: Pool, started: datetime.datetime) -> dict[str, Any]:
    """It has the fields of OpenAI's and of Anthropic's, which do not clash."""
    resident = pool.slots[choice.entry].resident
    context = resident.model.context if resident else choice.entry.context
    openais = {"object": "model", "created": int(started.timestamp()), "owned_by": "gpuffn", "max_model_len": context}
    anthropics = {"type": "model", "display_name": choice.name, "created_at": started.isoformat()}
    anthropics |= {"lifecycle": "active"}
    parent = choice.entry.name if choice.lora else None
    return {"id": choice.name, **openais, **anthropics, "parent": parent, "loaded": resident is not None}


def create_app(catalog: Catalog, pool: Pool, access: Access, truncate: bool = False) -> FastAPI:
    """`truncate` is the default of that field."""

    @contextlib.asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        with contextlib.closing(pool):
            yield

    metrics = Metrics(pool)
    routes = Routes(catalog, pool, access, metrics, truncate)
    started = datetime.datetime.now(datetime.UTC).replace(microsecond=0)
    app = FastAPI(lifespan=lifespan, openapi_url=None, dependencies=[Depends(access.check_host)])
    if access.origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=access.origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            allow_private_network=True,
        )
    app.add_middleware(RequestLog, count=metrics.count_request)
    app.add_exception_handler(RequestError, _refuse)
    app.add_exception_handler(HTTPException, _refuse)
    keyed = [Depends(access.check_key)]

    @app.post("/v1/chat/completions", dependencies=keyed)
    async def chat_completions(request: Request) -> Response:
        return await routes.generate(request, ChatRequest, ChoicesReply)

    @app.post("/v1/completions", dependencies=keyed)
    async def completions(request: Request) -> Response:
        return await routes.generate(request, CompletionRequest, ChoicesReply)

    @app.post("/v1/responses", dependencies=keyed)
    async def responses(request: Request) -> Response:
        return await routes.generate(request, ResponsesRequest, ResponsesReply)

    @app.post("/v1/messages", dependencies=keyed)
    async def messages(request: Request) -> Response:
        return await routes.generate(request, MessagesRequest, MessagesReply)

    @app.post("/v1/messages/count_tokens", dependencies=keyed)
    async def count_tokens(request: Request) -> Response:
        return await routes.count_tokens(request)

    @app.post("/v1/embeddings", dependencies=keyed)
    async def embeddings(request: Request) -> Response:
        return await routes.encode(request, "embed", EmbeddingsRequest)

    @app.post("/v1/rerank", dependencies=keyed)
    async def rerank(request: Request) -> Response:
        return await routes.encode(request, "rerank", RerankRequest)

    @app.post("/tokenize", dependencies=keyed)
    async def tokenize(request: Request) -> Response:
        return await routes.tokenize(request, TokenizeRequest)

    @app.post("/detokenize", dependencies=keyed)
    async def detokenize(request: Request) -> Response:
        return await routes.tokenize(request, DetokenizeRequest)

    @app.get("/v1/models", dependencies=keyed)
    async def all_models() -> dict[str, Any]:
        cards = [_card(choice, pool, started) for choice in catalog.choices()]
        page = {"has_more": False, "first_id": cards[0]["id"], "last_id": cards[-1]["id"]}
        return {"object": "list", "data": cards, **page}

    @app.get("/v1/models/{wanted:path}", dependencies=keyed)
    async def one_model(wanted: str) -> dict[str, Any]:
        return _card(catalog.named(wanted), pool, started)

    @app.get("/metrics", dependencies=keyed)
    async def prometheus() -> Response:
        return Response(metrics.text(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @app.get("/health")
    async def health() -> Response:
        sequences = sum(slot.sequences for slot in pool.slots.values())
        state = {"status": "failing" if pool.has_lost_its_device else "ok", "sequences": sequences}
        return JSONResponse(state, 503 if pool.has_lost_its_device else 200)

    return app
