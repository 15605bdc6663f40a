"""gpuffn serve"""

import os
import socket
from dataclasses import replace
from typing import Annotated

import typer

from gpuffn import checks
from gpuffn.cli import common
from gpuffn.errors import ArgumentError, UnsupportedError
from gpuffn.llm.cache_budget import CacheBudget
from gpuffn.llm.encoder import Encoder, require_task
from gpuffn.llm.loading import LoadOptions, load_encoder, make_plan
from gpuffn.llm.memory_limit import Companion
from gpuffn.llm.model import Model
from gpuffn.models.registry import open_checkpoint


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
        list[str] | None,
        typer.Option(help="A bearer token. May be repeated. Default: $GPUFFN_API_KEY and $GPUFFN_API_KEYS."),
    ] = None,
    name: Annotated[str | None, typer.Option(help="The model's name in replies. Default: from MODEL.")] = None,
    embedding_model: Annotated[str | None, typer.Option(help="Another model, for /v1/embeddings.")] = None,
    rerank_model: Annotated[str | None, typer.Option(help="Another model, for /v1/rerank.")] = None,
    truncate: Annotated[
        bool, typer.Option("--truncate", help="Cut texts that are too long to embed or rerank, and do not refuse them.")
    ] = False,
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
    precision: common.Precision = "fast",
    cache_dtype: common.CacheDtype = "f16",
    draft: common.Draft = None,
    lora: common.Lora = None,
    chat_template: common.ChatTemplateOption = None,
    gpu_memory: common.GpuMemory = None,
    vision: common.Vision = None,
    no_vision: common.NoVision = False,
    family: common.FamilyFiles = None,
) -> None:
    """Serve OpenAI's API: chats with tools, completions, responses, embeddings and reranking."""
    try:
        from gpuffn.serve.access import Access
        from gpuffn.serve.app import Served, create_app
        from gpuffn.serve.names import known_name
        from gpuffn.serve.server import run_server
        from gpuffn.serve.worker import Worker
    except ImportError as error:
        raise UnsupportedError(
            f"Serving needs {error.name}: install gpuffn with its serve extra, gpuffn[serve]"
        ) from error
    listed = os.environ.get("GPUFFN_API_KEYS", "").replace(",", " ").split()
    access = Access(host, api_key or [os.environ.get("GPUFFN_API_KEY", ""), *listed], allow_host or ())
    nbytes = None if cache_budget is None else checks.byte_count("--cache-budget", cache_budget)
    with _bind(host, port) as listener:
        checkpoint = open_checkpoint(model)
        loading = LoadOptions(
            quantize,
            context,
            precision,
            cache_dtype,
            draft,
            lora,
            chat_template,
            gpu_memory,
            common.vision_of(vision, no_vision),
        )
        sources = {"embed": embedding_model, "rerank": rerank_model}
        others = {task: (source, open_checkpoint(source)) for task, source in sources.items() if source}
        for task, (_, other) in others.items():
            require_task(other, task)
        plans = [make_plan(other, precision=precision) for _, other in others.values()]
        loading = replace(loading, companions=[Companion(each, each.checked_context(None)) for each in plans])
        main: Model | Encoder
        if checkpoint.generates:
            main = common.load_model(lambda prompts: prompts.tokenizer, checkpoint, adapter, loading)
            budget = CacheBudget(
                main.engine.runner, parallel, main.context, nbytes, main.plan.room(main.context, parallel)
            )
            task, worker = "generate", Worker(main.device, budget.limits.sequences + queue, main.engine, budget)
            sizes = f"up to {budget.limits.sequences} sequences at once, of up to {budget.longest:,} tokens"
        else:
            require_task(checkpoint, task := checkpoint.pooling.task if checkpoint.pooling else "embed")
            if task in others:
                raise ArgumentError(f"The server takes one model to {task}, got {model} and {others[task][0]}")
            main = load_encoder(checkpoint, loading, common.open_device(adapter), True)
            worker, sizes = Worker(main.device, parallel + queue), f"texts of up to {main.context:,} tokens"
        models = {task: Served(name or known_name(model, checkpoint), main)}
        for task, (source, other) in others.items():
            encoder = load_encoder(other, LoadOptions(precision=precision), main.device, True)
            models[task] = Served(known_name(source, other), encoder)
        app = create_app(models, access, worker, truncate)
        address = f"{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        common.note(f"Serving {', '.join(each.name for each in models.values())} at http://{address}/v1, {sizes}")
        run_server(app, worker, listener)
