"""gpuffn chat"""

import contextlib
import sys
from typing import Any

from gpuffn.cli import common
from gpuffn.errors import ArgumentError
from gpuffn.llm.model import Model


def _answer(model: Model, messages: list[dict[str, str]], options: dict[str, Any]) -> str:
    """What was written of the answer, even if Ctrl-C cut it short."""
    stream, shown = model.stream(messages, **options), []
    try:
        for text in stream:
            shown.append(text)
            common.write_text(text)
        common.write_text("\n")
        common.note_speed(stream.completion)
    except KeyboardInterrupt:
        stream.close()
        common.write_text("\n")
        common.note("Stopped.")
    return "".join(shown)


def chat(
    model: common.ModelArgument,
    system: common.System = None,
    max_tokens: common.MaxTokens = None,
    temperature: common.Temperature = None,
    top_k: common.TopK = None,
    top_p: common.TopP = None,
    min_p: common.MinP = None,
    repetition_penalty: common.Penalty = None,
    seed: common.Seed = None,
    thinking: common.Thinking = None,
    quantize: common.Quantize = None,
    context: common.Context = None,
    adapter: common.Adapter = None,
    precision: common.Precision = "exact",
) -> None:
    """Hold a conversation."""
    loaded = common.load_model(model, quantize, context, adapter, precision)
    options = {"max_tokens": max_tokens, "temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    options |= {"repetition_penalty": repetition_penalty, "seed": seed, "enable_thinking": thinking}
    opening = [{"role": "system", "content": system}] if system is not None else []
    loaded.prepare([*opening, {"role": "user", "content": "?"}], options)  # a fault in these shows before anyone types
    with contextlib.suppress(ImportError):  # the Windows console edits lines itself
        import readline  # noqa: F401 (gives input() editing and history)
    common.note("Ctrl-C stops an answer, /reset starts over, and Ctrl-D or /exit leaves.")

    messages = opening
    while True:
        try:
            line = input(">>> " if sys.stdin.isatty() and sys.stdout.isatty() else "")
            if line.strip() == "/exit":
                return
            if line.strip() == "/reset":
                messages = opening
            elif line.strip():
                asked = [*messages, {"role": "user", "content": line}]
                messages = [*asked, {"role": "assistant", "content": _answer(loaded, asked, options)}]
        except EOFError:
            return
        except KeyboardInterrupt:
            common.note("")
        except ArgumentError as error:
            common.note(f"error: {error} That message was left out; /reset starts over.")
