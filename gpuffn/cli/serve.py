"""gpuffn serve"""

import gc
import os
import socket
from typing import Annotated

import typer

from gpuffn import checks
from gpuffn.cli import common
from gpuffn.errors import ArgumentError, UnsupportedError
from gpuffn.llm.fitting import usable_bytes
from gpuffn.llm.loading import LoadOptions
from gpuffn.text.templates import start_template_worker


def _bind(host: str, port: int) -> socket.socket:
    """Before the model loads, so that a port in use is known at once."""
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise ArgumentError(f"--host and --port must name a free address, got {host}:{port}: {error}") from error


def serve(
    models: Annotated[
        list[str],
        typer.Argument(
            metavar="[NAME=]MODEL...", help="The first is loaded at once, and each other when a request names it."
        ),
    ],
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free one.")] = 8000,
    host: Annotated[str, typer.Option(help="Any address but a loopback one needs an API key.")] = "127.0.0.1",
    api_key: Annotated[
        list[str] | None,
        typer.Option(
            help="A key that requests must have. May be repeated. Default: $GPUFFN_API_KEY and $GPUFFN_API_KEYS."
        ),
    ] = None,
    name: Annotated[str | None, typer.Option(help="The first model's name. Default: from MODEL.")] = None,
    embedding_model: Annotated[str | None, typer.Option(help="Another model, for /v1/embeddings.")] = None,
    rerank_model: Annotated[str | None, typer.Option(help="Another model, for /v1/rerank.")] = None,
    truncate: Annotated[
        bool, typer.Option("--truncate", help="Cut texts that are too long to embed or rerank, and do not refuse them.")
    ] = False,
    allow_host: Annotated[
        list[str] | None, typer.Option(help="Another name for the Host header. May be repeated.")
    ] = None,
    cors_origin: Annotated[
        list[str] | None, typer.Option(help="Let web pages of this origin call the server. May be repeated.")
    ] = None,
    max_loaded: Annotated[
        int | None, typer.Option(min=1, help="The most models in memory at once. Default: as many as fit.")
    ] = None,
    parallel: Annotated[int, typer.Option(min=1, help="The most sequences that each model runs at once.")] = 8,
    queue: Annotated[
        int, typer.Option(min=0, help="The most that wait for each model. Beyond that the answer is 429.")
    ] = 64,
    cache_budget: Annotated[
        str | None, typer.Option(help="The most for each model's cache. Default: 1GiB, or one context.")
    ] = None,
    quantize: common.Quantize = None,
    context: common.Context = None,
    adapter: common.Adapter = None,
    precision: common.Precision = "fast",
    cache_dtype: common.CacheDtype = "f16",
    draft: common.Draft = None,
    lora: Annotated[
        list[str] | None,
        typer.Option(metavar="[NAME=]PATH", help="A LoRA on the first model, served under its name. May be repeated."),
    ] = None,
    chat_template: common.ChatTemplateOption = None,
    gpu_memory: common.GpuMemory = None,
    vision: common.Vision = None,
    no_vision: common.NoVision = False,
    family: common.FamilyFiles = None,
) -> None:
    """Serve OpenAI's and Anthropic's APIs: chats with tools and images, completions, embeddings and reranking."""
    try:
        from gpuffn.serve.access import Access
        from gpuffn.serve.app import create_app
        from gpuffn.serve.catalog import Catalog
        from gpuffn.serve.entries import Named, checked_entries, with_loras
        from gpuffn.serve.loader import Loader
        from gpuffn.serve.pool import Pool, Room
        from gpuffn.serve.residents import Sizes
        from gpuffn.serve.server import run_server
    except ImportError as error:
        raise UnsupportedError(
            f"Serving needs {error.name}: install gpuffn with its serve extra, gpuffn[serve]"
        ) from error
    listed = os.environ.get("GPUFFN_API_KEYS", "").replace(",", " ").split()
    keys = api_key or [os.environ.get("GPUFFN_API_KEY", ""), *listed]
    access = Access(host, keys, allow_host or (), cors_origin or ())
    sizes = Sizes(parallel, None if cache_budget is None else checks.byte_count("--cache-budget", cache_budget))
    named = [Named.parse(each) for each in models]
    named[0] = named[0]._replace(name=name or named[0].name)
    encoders = {"embed": embedding_model, "rerank": rerank_model}
    companions = {task: Named.parse(source) for task, source in encoders.items() if source}
    options = LoadOptions(
        quantize,
        context,
        precision,
        cache_dtype,
        draft,
        chat_template=chat_template,
        gpu_memory=gpu_memory,
        vision=common.vision_of(vision, no_vision),
    )
    options = with_loras(options, lora or ())

    with _bind(host, port) as listener:
        start_template_worker()
        device = common.open_device(adapter)
        catalog = Catalog(checked_entries(named, companions, options, sizes, device))
        nbytes = usable_bytes(device) if gpu_memory is None else checks.byte_count("--gpu-memory", gpu_memory)
        gc.freeze()  # A collection stops every thread, and need not look at the vocabularies again.
        loader = Loader(None if adapter is None else device, sizes)
        pool = Pool(catalog.entries, loader.load, Room(max_loaded, nbytes), capacity=parallel + queue)
        first = catalog.entries[0]
        pool.add(first, loader.load(first, [], progress=True))
        names = ", ".join(choice.name for choice in catalog.choices())
        address = f"{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        common.note(f"Serving {names} at http://{address}/v1, {pool.residents[0]}")
        run_server(create_app(catalog, pool, access, truncate), pool, listener)
