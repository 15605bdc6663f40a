"""A line of log for each request. It has nothing from a body or a query, where a prompt may be."""

import logging
import time
from collections.abc import Callable

from starlette.types import ASGIApp, Message, Receive, Scope, Send

LOG = logging.getLogger("gpuffn.serve")


class RequestLog:
    """A route may set `request.state.summary` to a function that gives the end of the line."""

    def __init__(self, app: ASGIApp, count: Callable[[str, int], None]) -> None:
        """`count` gets each request's route and status."""
        self._count = count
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
            # An unknown path is the client's own text, so it is not counted under that.
            self._count(getattr(scope.get("route"), "path", "other"), status)
            client = (scope.get("client") or "-")[0]
            path = ascii(scope["path"][:100])[1:-1]
            line = f"{client} {scope['method']} {path} {status} {time.perf_counter() - started:.2f} s"
            LOG.info("%s", ", ".join([line, *([state["summary"]()] if "summary" in state else [])]))
