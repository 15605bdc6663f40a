"""Keeps a part of a crowded step for the requests that have the least to compute."""

from collections.abc import Iterable
from typing import NamedTuple

from gpuffn.engine.request import Request


class Share(NamedTuple):
    tokens: int = 0
    outputs: int = 0


class Demand(NamedTuple):
    request: Request
    remaining: int
    """The tokens that it must compute before it draws again."""
    share: Share
    """What it would take of a step that it had to itself."""
    is_running: bool


def fills(demands: Iterable[Demand], step: Share) -> bool:
    shares = [demand.share for demand in demands]
    tokens = sum(share.tokens for share in shares)
    outputs = sum(share.outputs for share in shares)
    return tokens >= step.tokens or outputs >= step.outputs


def reserve(demands: Iterable[Demand], step: Share, free_places: int) -> dict[Request, Share]:
    """Half of the step goes to the shortest demands. The rest is left to the oldest, so that none starves."""
    tokens_left = step.tokens // 2
    outputs_left = step.outputs // 2
    reserved = {}
    for demand in sorted(demands, key=lambda each: each.remaining):
        if not (tokens_left and outputs_left):
            break
        if not demand.is_running:
            if free_places <= 0:
                continue
            free_places -= 1
        tokens = min(demand.share.tokens, tokens_left)
        # No request is let into a step that has no output left, so each has at least one.
        outputs = min(max(1, demand.share.outputs), outputs_left)
        reserved[demand.request] = Share(tokens, outputs)
        tokens_left -= tokens
        outputs_left -= outputs
    return reserved
