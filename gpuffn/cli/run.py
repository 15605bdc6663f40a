"""gpuffn run"""

from typing import Annotated

import typer

from gpuffn.cli import common
from gpuffn.errors import ArgumentError


def run(
    model: common.ModelArgument,
    prompt: Annotated[str, typer.Argument(help="The user's message.")],
    raw: Annotated[bool, typer.Option("--raw", help="Continue the prompt as plain text, with no template.")] = False,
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
    precision: common.Precision = "exact",
) -> None:
    """Answer one prompt."""
    if raw and system is not None:
        raise ArgumentError("--system needs the chat template, got --raw")
    messages = [{"role": "system", "content": system}] if system is not None else []
    stream = common.load_model(model, quantize, context, adapter, precision).stream(
        prompt if raw else [*messages, {"role": "user", "content": prompt}],
        max_tokens=max_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        repetition_penalty=repetition_penalty,
        seed=seed,
        stop=stop,
        enable_thinking=thinking,
    )
    for text in stream:
        common.write_text(text)
    common.write_text("\n")
    common.note_speed(stream.completion)
