"""gpuffn run"""

import contextlib
from pathlib import Path
from typing import Annotated, Any

import typer

from gpuffn.cli import common
from gpuffn.cli.reading import piped_text
from gpuffn.engine.options import Options
from gpuffn.errors import ArgumentError
from gpuffn.llm.loading import LoadOptions
from gpuffn.text.image_parts import user_message
from gpuffn.text.pictures import Picture


def run(
    model: common.ModelArgument,
    prompt: Annotated[str | None, typer.Argument(help="The user's message. Piped input is added to it.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the prompt as plain text, with no template.")] = False,
    image: Annotated[
        list[Path] | None, typer.Option(help="A picture for the model to see, before the text. May be repeated.")
    ] = None,
    system: common.System = None,
    max_tokens: common.MaxTokens = None,
    temperature: common.Temperature = None,
    top_k: common.TopK = None,
    top_p: common.TopP = None,
    min_p: common.MinP = None,
    repetition_penalty: common.Penalty = None,
    seed: common.Seed = None,
    stop: Annotated[list[str] | None, typer.Option(help="End the answer before this text. May be repeated.")] = None,
    thinking: common.Thinking = None,
    quantize: common.Quantize = None,
    context: common.Context = None,
    adapter: common.Adapter = None,
    precision: common.Precision = "fast",
    cache_dtype: common.CacheDtype = "f16",
    draft: common.Draft = None,
    lora: common.Lora = None,
    chat_template: common.ChatTemplateOption = None,
    profile: Annotated[bool, typer.Option("--profile", help="Show the GPU time of each kernel afterwards.")] = False,
    gpu_memory: common.GpuMemory = None,
    vision: common.Vision = None,
    no_vision: common.NoVision = False,
    family: common.FamilyFiles = None,
) -> None:
    """Answer one prompt."""
    if raw and system is not None:
        raise ArgumentError("--system needs the chat template, got --raw")
    if raw and chat_template is not None:
        raise ArgumentError("--chat-template is for a chat, got --raw")
    if raw and image:
        raise ArgumentError("--image needs the chat template, got --raw")
    parts = [part for part in (prompt, piped_text(is_needed=prompt is None and not image)) if part]
    if not parts and prompt is None and not image:
        raise ArgumentError("A prompt must follow the model or be piped in, got none")
    text = "\n\n".join(parts)
    messages: list[dict[str, Any]] = [{"role": "system", "content": system}] if system is not None else []
    request = text if raw else [*messages, user_message(text, [Picture("--image", path) for path in image or ()])]
    options: Options = {
        "max_tokens": max_tokens,
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "min_p": min_p,
        "repetition_penalty": repetition_penalty,
        "seed": seed,
        "stop": stop or None,
        "enable_thinking": thinking,
    }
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
    loaded = common.load_model(lambda prompts: prompts.prepare(request, options, text=True), model, adapter, loading)
    stream = loaded.stream(request, **options)
    with loaded.profile() if profile else contextlib.nullcontext() as timings:
        common.write_reply(stream)
    common.note_speed(stream.completion, loaded.context)
    if timings:
        common.note(f"\n{timings}")
