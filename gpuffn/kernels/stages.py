"""Which part of a call to a language model is being recorded.

Rounding activations to bytes turns a difference in the last bit of one sum into a difference of whole steps a few layers
later. So one seed gives one text only if no token's rounding depends on the step that it happens to be in.
"""

import enum
from collections.abc import Callable
from contextvars import ContextVar
from typing import TypeVar

from gpuffn.runtime.current import with_value
from gpuffn.runtime.tracing import depends_on

T = TypeVar("T")
STEP_TOKENS = 512
"""The most tokens in one step of a model."""


class Stage(enum.IntEnum):
    ANY = enum.auto()
    """Each op takes the fastest schedule that its precision allows."""
    PROMPT = enum.auto()
    """The tokens only fill the cache. They may be rounded to bytes, and each gets the same bits in a step of any size."""
    ANSWER = enum.auto()
    """The tokens' results are read, so they are never rounded to bytes."""


_stage: ContextVar[Stage] = ContextVar("stage", default=Stage.ANY)
current_stage = _stage.get
depends_on(_stage)


def in_stage(stage: Stage, work: Callable[[], T]) -> T:
    """Call `work` with `stage` as the current one."""
    return with_value(_stage, stage, work)
