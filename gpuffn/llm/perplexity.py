"""Perplexity over windows of a text, as llama.cpp's `llama-perplexity` takes it."""

import math
from typing import NamedTuple

from gpuffn.errors import ArgumentError
from gpuffn.llm.model import Model
from gpuffn.progress import progress_bar
from gpuffn.text.tokenizer import Tokenizer


class Perplexity(NamedTuple):
    perplexity: float
    windows: int
    tokens: int
    """Those that were scored."""


def text_windows(tokenizer: Tokenizer, text: str, size: int) -> list[list[int]]:
    """Each starts with BOS, where the model has one. What is left over at the end is dropped."""
    ids, start = tokenizer.encode(text, add_eos=False), list(tokenizer.opening)
    if len(ids) < size:
        raise ArgumentError(f"The text must fill a window of {size} tokens, got {len(ids)}. Give a smaller --context.")
    return [start + ids[first + len(start) : first + size] for first in range(0, len(ids) - size + 1, size)]


def perplexity(model: Model, windows: list[list[int]], progress: bool) -> Perplexity:
    """The first half of a window is only context, so that no token is scored with little before it."""
    total, tokens = 0.0, 0
    with progress_bar("Scoring", len(windows), progress) as advance:
        for window in windows:
            given = len(window) // 2 + 1
            total, tokens = total + model.score(window[:given], [window[given:]])[0], tokens + len(window) - given
            advance(1)
    return Perplexity(math.exp(-total / tokens), len(windows), tokens)
