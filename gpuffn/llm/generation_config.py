"""What a checkpoint says of generation."""

import math
from dataclasses import dataclass

from gpuffn.errors import UnsupportedError
from gpuffn.io.hf.generation_keys import REFUSED, REFUSED_IN_SAMPLING
from gpuffn.kernels.sampling import Sampling
from gpuffn.settings import Settings


@dataclass(frozen=True)
class GenerationConfig:
    sampling: Sampling
    """The draw is greedy unless the checkpoint asks for sampling. The filters also apply to a caller's temperature."""
    end_tokens: frozenset[int]
    stop: list[str]
    repetition_penalty: float
    bans: dict[int, float]
    """Each of these tokens cannot come of that many of a sequence's first draws."""


def _bans(settings: Settings, end_tokens: frozenset[int]) -> dict[int, float]:
    words = settings.listed("bad_words_ids", list)
    if not all(len(word) == 1 and isinstance(word[0], int) for word in words):
        raise UnsupportedError(f"{settings.origin}: bad_words_ids of more than one token are not implemented")
    bans: dict[int, float] = dict.fromkeys(settings.listed("begin_suppress_tokens", int), 1)
    if least := settings.integer("min_new_tokens", 0, 0):
        bans |= dict.fromkeys(end_tokens, least)
    bans |= dict.fromkeys({word[0] for word in words} - end_tokens, math.inf)
    return bans | dict.fromkeys(settings.listed("suppress_tokens", int), math.inf)


def read_generation_config(settings: Settings, vocabulary: int) -> GenerationConfig:
    samples = settings.get("do_sample")
    refused = REFUSED | REFUSED_IN_SAMPLING if samples else REFUSED
    for key, neutral in refused.items():
        settings.require(key, *neutral)
    sampling = Sampling(
        temperature=settings.real("temperature", 1.0, zero=True) if samples else 0.0,
        top_k=max(0, settings.integer("top_k", 0, -1)),
        top_p=min(1.0, settings.real("top_p", 1.0, zero=True)),
        min_p=min(1.0, settings.real("min_p", 0.0, zero=True)),
    )
    end_tokens = frozenset(settings.listed("eos_token_id", int))
    bans = {token: draws for token, draws in _bans(settings, end_tokens).items() if 0 <= token < vocabulary}
    return GenerationConfig(
        sampling=sampling,
        end_tokens=end_tokens,
        repetition_penalty=settings.real("repetition_penalty", 1.0),
        stop=settings.listed("stop_strings", str),
        bans=bans,
    )
