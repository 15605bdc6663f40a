"""The server's life: it ends on a signal or with its device, and no request is left without an answer."""

import asyncio
import logging
import signal
import socket
from types import FrameType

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
        self._signal: int | None = None

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._signal = sig
        super().handle_exit(sig, frame)

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or self._pool.has_lost_its_device

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().call_later(_GRACE_SECONDS, self._pool.refuse_all)
        await super().shutdown(sockets)
        if self._signal and self._pool.is_loading:  # Python would wait for that thread, so the signal ends the process.
            signal.signal(self._signal, signal.SIG_DFL)
            signal.raise_signal(self._signal)


def run_server(app: FastAPI, pool: Pool, listener: socket.socket) -> None:
    LOG.addHandler(handler := logging.StreamHandler())
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    LOG.setLevel(logging.INFO)
    _Server(app, pool).run([listener])
    if pool.has_lost_its_device:
        raise DeviceError("The device was lost, so the server has stopped. Start it again.")
