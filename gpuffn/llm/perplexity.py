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
    """This many tokens were scored."""


def text_windows(tokenizer: Tokenizer, text: str, size: int) -> list[list[int]]:
    """Cut `text` into windows. Each starts with BOS, where the model has one. What is left at the end is dropped."""
    ids = tokenizer.encode(text, add_eos=False)
    opening = list(tokenizer.opening)
    if len(ids) < size:
        raise ArgumentError(f"The text must fill a window of {size} tokens, got {len(ids)}. Give a smaller --context.")
    starts = range(0, len(ids) - size + 1, size)
    return [opening + ids[start + len(opening) : start + size] for start in starts]


def perplexity(model: Model, windows: list[list[int]], progress: bool) -> Perplexity:
    """The first half of a window is only context, so that no token is scored with little before it."""
    total_logprob = 0.0
    tokens = 0
    with progress_bar("Scoring", len(windows), progress) as advance:
        for window in windows:
            given = len(window) // 2 + 1
            (logprob,) = model.score(window[:given], [window[given:]])
            total_logprob += logprob
            tokens += len(window) - given
            advance(1)
    return Perplexity(math.exp(-total_logprob / tokens), len(windows), tokens)
