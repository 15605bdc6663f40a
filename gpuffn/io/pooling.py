"""How a model turns a text's hidden states into one vector, or into a score."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

MODES = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")
"""As sentence-transformers names them."""


@dataclass(frozen=True)
class Pooling:
    task: Literal["embed", "rerank"]
    modes: tuple[str, ...]
    """Their results lie side by side."""
    dense: tuple[str | None, ...] = ()
    """The activation of each linear layer that follows: "tanh", "sigmoid" or None. Layer i has the tensors `dense.i`."""
    normalize: bool = False
    max_length: int | None = None
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str | None = None
    include_prompt: bool = True
    lowercase: bool = False
