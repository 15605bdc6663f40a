"""The server's life: it ends on a signal or with its device, and no request is left without an answer."""

import asyncio
import logging
import socket

import uvicorn
from fastapi import FastAPI

from gpuffn.errors import DeviceError
from gpuffn.serve.log import LOG
from gpuffn.serve.pool import Pool

_GRACE_SECONDS = 5


class _Server(uvicorn.Server):
    def __init__(self, app: FastAPI, pool: Pool) -> None:
        super().__init__(
            uvicorn.Config(app, log_level="warning", server_header=False, timeout_graceful_shutdown=2 * _GRACE_SECONDS)
        )
        self._pool = pool

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or self._pool.has_lost_its_device

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().call_later(_GRACE_SECONDS, self._pool.refuse_all)
        await super().shutdown(sockets)


def run_server(app: FastAPI, pool: Pool, listener: socket.socket) -> None:
    LOG.addHandler(handler := logging.StreamHandler())
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    LOG.setLevel(logging.INFO)
    _Server(app, pool).run([listener])
    if pool.has_lost_its_device:
        raise DeviceError("The device was lost, so the server has stopped. Start it again.")
