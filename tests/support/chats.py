"""Tokenizers with each kind of chat template, and replies read as the engine reads them. None needs a device."""

import functools
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest

import gpuffn as gf
from gpuffn.text.stream import TextStream
from tests.support import tools as t

OWN = Path(__file__).parent / "templates"


class Template(NamedTuple):
    markers: list[str]
    end: str
    opening: str
    """A pattern for the end of a prompt in which the model's turn is open."""


_CHATML = r"<\|im_start\|>assistant\n(<think>\s*(</think>\s*)?)?"
_QWEN = Template(t.HERMES_TOKENS, "<|im_end|>", _CHATML)
_MISTRAL = Template(t.MISTRAL_TOKENS, "<|im_end|>", r"\[/(INST|TOOL_RESULTS)\]")
_LLAMA = Template(t.LLAMA_TOKENS, "<|eot_id|>", r"assistant<\|end_header_id\|>\n\n")
_PHI = Template(["<|user|>", "<|assistant|>", "<|end|>"], "<|end|>", r"<\|assistant\|>\n")
_GEMMA = Template(t.GEMMA_TOKENS, "<turn|>", r"<\|turn>model\n(<\|channel>thought\n<channel\|>)?|<tool_response\|>")
_HARMONY = Template(t.HARMONY_TOKENS, "<|return|>", r"<\|start\|>assistant")
_R1 = Template(t.DEEPSEEK_TOKENS, "<｜end▁of▁sentence｜>", "<｜Assistant｜><think>\n|<｜tool▁outputs▁end｜>")
TEMPLATES = {
    "alternating": _PHI,
    "bare_json": _LLAMA,
    "brackets": _MISTRAL,
    "channels": _HARMONY,
    "forgetful": _R1,
    "one_turn": _GEMMA,
    "tags": _QWEN,
    "HuggingFaceTB-SmolLM3-3B": _QWEN,
    "Mistral-Small-3.2-24B-Instruct-2506": _MISTRAL,
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": _QWEN._replace(markers=t.HERMES_TOKENS[:4]),
    "Qwen-QwQ-32B": _QWEN,
    "Qwen-Qwen2.5-7B-Instruct": _QWEN._replace(markers=t.HERMES_TOKENS[:2]),
    "Qwen-Qwen3-0.6B": _QWEN,
    "Qwen3-Coder": _QWEN,
    "Qwen3.5-4B": _QWEN,
    "deepseek-ai-DeepSeek-R1-Distill-Llama-8B": _R1,
    "google-gemma-4-31B-it": _GEMMA,
    "ibm-granite-granite-3.3-2B-Instruct": Template(t.GRANITE_TOKENS, "<|end_of_text|>", r"assistant<\|end_of_role\|>"),
    "meta-llama-Llama-3.1-8B-Instruct": _LLAMA,
    "meta-llama-Llama-3.2-3B-Instruct": _LLAMA,
    "microsoft-Phi-3.5-mini-instruct": _PHI,
    "mistralai-Ministral-3-14B-Reasoning-2512": _MISTRAL._replace(markers=[*t.MISTRAL_TOKENS, "[THINK]", "[/THINK]"]),
    "mistralai-Mistral-Nemo-Instruct-2407": _MISTRAL,
    "openai-gpt-oss-120b": _HARMONY,
}
"""Our own, which each have some of the real ones' habits, and then the real ones."""
every_template = pytest.mark.parametrize("name", TEMPLATES)


@functools.cache
def tokenizer_with(template, markers=(), end="<|im_end|>"):
    with tempfile.TemporaryDirectory() as folder:
        return gf.load_tokenizer(t.write_vocabulary(Path(folder), template, markers, end))


def tokenizer_of(name):
    """Skips the test for a real template that is not there."""
    path = next((each for folder in (OWN, t.TEMPLATES) if (each := folder / f"{name}.jinja").exists()), None)
    if not path:
        pytest.skip("the real templates are not beside the checkout")
    return tokenizer_with(path.read_text(encoding="utf-8"), tuple(TEMPLATES[name].markers), TEMPLATES[name].end)


def as_message(reasoning, text, calls):
    calls = [gf.ToolCall(f"call_{index}", *call) for index, call in enumerate(calls)]
    return gf.Completion(text, [], "stop", None, None, reasoning, calls).message


def marked_tokens(tokenizer, chat, ids):
    stream = TextStream(tokenizer, [], [], chat.markers)
    return [*map(stream.push, ids), stream.flush()]


def parsed(chat, texts):
    """The reasoning, the text, and the name and arguments of each call."""
    if not chat.parser:
        return "", "".join(texts), []
    chat.parser.restart()
    pieces = [piece for text in texts for piece in chat.parser.feed(text)] + chat.parser.feed("", final=True)
    reasoning, text, calls = (
        [value for kind, value in pieces if kind == each] for each in ("reasoning", "text", "call")
    )
    return "".join(reasoning), "".join(text), [(call.name, call.arguments) for call in calls]
