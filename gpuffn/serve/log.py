"""A line of log for each request. It has nothing from a body or a query, where a prompt may be."""

import logging
import time

from starlette.types import ASGIApp, Message, Receive, Scope, Send

LOG = logging.getLogger("gpuffn.serve")


class RequestLog:
    """A route may set `request.state.summary` to a function that gives the end of the line."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        started = time.perf_counter()
        status = 500
        state = scope.setdefault("state", {})

        async def watched(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, watched)
        finally:
            client = (scope.get("client") or "-")[0]
            path = ascii(scope["path"][:100])[1:-1]
            line = f"{client} {scope['method']} {path} {status} {time.perf_counter() - started:.2f} s"
            LOG.info("%s", ", ".join([line, *([state["summary"]()] if "summary" in state else [])]))
