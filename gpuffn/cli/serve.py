"""gpuffn serve"""

import os
import socket
from pathlib import Path
from typing import Annotated

import typer

from gpuffn.cli import common
from gpuffn.engine.batch import Budget
from gpuffn.engine.loading import LoadOptions
from gpuffn.errors import ArgumentError, UnsupportedError


def _bind(host: str, port: int) -> socket.socket:
    """Before the model loads, so that a port in use is known at once."""
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise ArgumentError(f"--host and --port must name a free address, got {host}:{port}: {error}") from error


def serve(
    model: common.ModelArgument,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free one.")] = 8000,
    host: Annotated[str, typer.Option(help="Any address but a loopback one needs an API key.")] = "127.0.0.1",
    api_key: Annotated[
        str | None, typer.Option(envvar="GPUFFN_API_KEY", help="Clients send it as a bearer token.")
    ] = None,
    allow_host: Annotated[
        list[str] | None, typer.Option(help="Another name for the Host header. May be repeated.")
    ] = None,
    parallel: Annotated[int, typer.Option(min=1, help="The most sequences that run at once.")] = 8,
    queue: Annotated[int, typer.Option(min=0, help="The most that wait. Beyond that the answer is 429.")] = 64,
    cache_budget: Annotated[
        str | None, typer.Option(help="The most for the cache. Default: 1GiB, or one context.")
    ] = None,
    quantize: common.Quantize = None,
    context: common.Context = None,
    adapter: common.Adapter = None,
    precision: common.Precision = "exact",
    cache_dtype: common.CacheDtype = "f16",
    draft: common.Draft = None,
) -> None:
    """Serve OpenAI's completions API."""
    try:
        from gpuffn.serve.access import Access
        from gpuffn.serve.app import create_app
        from gpuffn.serve.server import run_server
        from gpuffn.serve.worker import Worker
    except ImportError as error:
        raise UnsupportedError(
            f"Serving needs {error.name}: install gpuffn with its serve extra, gpuffn[serve]"
        ) from error
    access = Access(host, api_key, allow_host or ())
    budget = None if cache_budget is None else common.parse_bytes("--cache-budget", cache_budget)
    with _bind(host, port) as listener:
        loading = LoadOptions(quantize, context, precision, cache_dtype, draft)
        loaded = common.load_model(lambda prompts: prompts.tokenizer, model, adapter, loading)
        name = Path(model).resolve().name if os.path.exists(model) else model  # noqa: PTH110 (a Hub id is no path)
        worker = Worker(loaded.engine, limits := Budget(loaded.engine.runner, parallel, loaded.context, budget), queue)
        app = create_app(loaded, name, access, worker)
        address = f"{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        sizes = f"up to {limits.limits.sequences} sequences at once, of up to {limits.longest:,} tokens"
        common.note(f"Serving {name} at http://{address}/v1, {sizes}")
        run_server(app, worker, listener)
