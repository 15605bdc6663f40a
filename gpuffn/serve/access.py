"""Who may talk to the server, and how much they may send."""

import contextlib
import ipaddress
import re
import secrets
import socket
from collections.abc import Collection
from urllib.parse import urlsplit

from fastapi import Request
from starlette.requests import ClientDisconnect

from gpuffn.errors import ArgumentError
from gpuffn.serve.protocol import RequestError


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def is_loopback(host: str) -> bool:
    return host == "localhost" or ((address := _address(host)) is not None and address.is_loopback)


def _checked_origin(origin: str) -> str:
    """Spell it as a browser does. "*" and "null" are no names, and would let any page use the server."""
    match = re.fullmatch(r"([a-z][a-z0-9+.-]*://[^/*@\s?#]+)/?", origin.lower())
    if not match:
        raise ArgumentError(f"--cors-origin must be one page's origin, such as http://localhost:3000, got {origin!r}")
    return re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", match[1])


class Access:
    """Its checks are coroutines, since FastAPI would make a plain function wait for a free thread."""

    def __init__(
        self,
        host: str = "127.0.0.1",
        api_keys: Collection[str] = (),
        allowed_hosts: Collection[str] = (),
        origins: Collection[str] = (),
    ) -> None:
        self.origins = [_checked_origin(origin) for origin in origins]
        self._is_public = not is_loopback(host)
        self._keys = [key.encode() for key in api_keys if key]
        if self._is_public and not self._keys:
            raise ArgumentError(f"listening on {host!r} needs an API key: set GPUFFN_API_KEY, or give --api-key")
        self._names = {
            name.lower() for name in [*allowed_hosts, *([host, socket.gethostname()] if self._is_public else [])]
        }

    async def check_host(self, request: Request) -> None:
        """A web page can point a name of its own at this server. It cannot do that with an address."""
        host = ""
        with contextlib.suppress(ValueError):
            host = urlsplit(f"//{request.headers.get('host', '')}").hostname or ""
        if not (is_loopback(host) or host in self._names or (self._is_public and _address(host))):
            raise RequestError(
                400, f"The Host {host!r:.80} is not this server's. If it is meant to be, give --allow-host."
            )

    async def check_key(self, request: Request) -> int:
        """Which of the keys it has, as OpenAI's bearer token or in Anthropic's header."""
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        given = [token if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")]
        matches = [any(secrets.compare_digest(each.encode("latin-1"), key) for each in given) for key in self._keys]
        if matches and not any(matches):
            raise RequestError(401, "The API key is missing or wrong", code="invalid_api_key")
        return matches.index(True) if matches else 0


async def read_body(request: Request, limit: int) -> bytes:
    # A browser sends the other types from any page without asking first.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise RequestError(415, "Content-Type must be application/json")
    body = bytearray()
    try:
        async for piece in request.stream():
            body += piece
            if len(body) > limit:
                raise RequestError(413, f"The body is over the limit of {limit:,} bytes")
    except ClientDisconnect:
        raise RequestError(400, "The client left before it had sent the body") from None
    return bytes(body)
