"""Reserves a part of a crowded step for the requests that have the least to compute."""

from collections.abc import Sequence
from typing import NamedTuple

from gpuffn.engine.request import Request


class Quota(NamedTuple):
    """An amount of a step: tokens to compute, and rows of logits."""

    tokens: int
    outputs: int


class Demand(NamedTuple):
    """What one request asks of the next step."""

    request: Request
    remaining: int
    """The request must compute this many tokens before it draws again."""
    wanted: Quota
    """The request would take this much of a step that it had to itself."""
    is_running: bool


def fills_step(demands: Sequence[Demand], whole_step: Quota) -> bool:
    tokens = sum(demand.wanted.tokens for demand in demands)
    outputs = sum(demand.wanted.outputs for demand in demands)
    return tokens >= whole_step.tokens or outputs >= whole_step.outputs


def quotas_for(demands: Sequence[Demand], whole_step: Quota, free_slots: int) -> dict[Request, Quota]:
    """Give half of the step to the shortest demands. The rest is left to the oldest, so that no request starves.

    At most `free_slots` of the requests that are still waiting get a quota.
    """
    tokens_left = whole_step.tokens // 2
    outputs_left = whole_step.outputs // 2
    quotas = {}
    for demand in sorted(demands, key=lambda each: each.remaining):
        if not (tokens_left and outputs_left):
            break
        if not demand.is_running:
            if free_slots <= 0:
                continue
            free_slots -= 1
        tokens = min(demand.wanted.tokens, tokens_left)
        # No request is let into a step that has no output left, so each quota has at least one.
        outputs = min(max(1, demand.wanted.outputs), outputs_left)
        quotas[demand.request] = Quota(tokens, outputs)
        tokens_left -= tokens
        outputs_left -= outputs
    return quotas
