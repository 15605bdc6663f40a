"""The way of tokens to their experts and back: choosing the experts, sorting by them, and the weighted sum.

A *pair* is a token with one of its experts. A *tile* is some consecutive pairs of one expert, which share one reading of
its weights. It is four u32: the expert, its first pair, the pair after its last, and a zero.
"""

from typing import NamedTuple

from gpuffn.kernels.families import family_of
from gpuffn.kernels.gather import record_gather
from gpuffn.kernels.operands import groups, power_of_two
from gpuffn.runtime.bindings import Read, Write
from gpuffn.runtime.device import Device
from gpuffn.runtime.kernel import builtin
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import Tensor

_MOST_PAIRS = 1 << 18  # It keeps the sort's loops well under the drivers' cap.
ROUTE = builtin(
    "experts/route.wgsl",
    {"logits": Read(), "scales": Read(optional=True), "tiles": Write("u32", quads=True), "weights": Write()},
    dict.fromkeys(["tokens", "count", "chosen", "summed"], "u32"),
)
ROUTE_BACKWARD = builtin(
    "experts/route_backward.wgsl",
    {"choices": Read("u32", quads=True), "places": Read("u32"), "grad_logits": Write()}
    | dict.fromkeys(["logits", "weights", "grad_weights"], Read()),
    dict.fromkeys(["tokens", "count", "chosen"], "u32") | {"scale": "f32"},
)
GROUP = builtin(
    "experts/group.wgsl",
    {
        "choices": Read("u32", quads=True),
        "places": Write("u32"),
        "tokens": Write("u32"),
        "tiles": Write("u32", quads=True),
    },
    dict.fromkeys(["pairs", "chosen", "tile_size"], "u32"),
)
MIX = builtin(
    "experts/mix.wgsl",
    {"results": Read(), "weights": Read(), "places": Read("u32", optional=True), "output": Write()}
    | dict.fromkeys(["shared_output", "shared_gate", "residual"], Read(optional=True)),
    dict.fromkeys(["tokens", "columns", "chosen"], "u32") | {"scale": "f32"},
)


class Routing(NamedTuple):
    """The experts of each token, the best first."""

    choices: Tensor
    """u32 [pairs, 4]: a tile for each pair alone, in the order of the tokens."""
    weights: Tensor
    """[tokens, chosen]"""


class Grouping(NamedTuple):
    """The pairs, sorted by their experts. A pair's *place* is its index in that order."""

    tiles: Tensor
    """u32 [tiles, 4], of places. Some tiles are empty."""
    places: Tensor
    """u32 [pairs]: the place of each pair."""
    tokens: Tensor
    """u32 [pairs]: the token at each place."""


def routing_cost(experts: int) -> int:
    """The work for one token, whose experts are each compared with all the others."""
    return 8 * experts * experts


def most_routed_tokens(device: Device, experts: int, chosen: int) -> int:
    """The most tokens that one routing and one grouping can take."""
    fitting = device.span_bytes // (4 * max(experts, 4 * chosen))
    return min(fitting, device.work_budget // routing_cost(experts), _MOST_PAIRS // chosen)


def record_routing(
    recorder: CommandRecorder, logits: Tensor, chosen: int, renormalize: bool = True, scales: Tensor | None = None
) -> Routing:
    """With `renormalize` the softmax is over the chosen experts, and otherwise over all. `scales` is [experts]."""
    tokens, experts = logits.shape
    routing = Routing(recorder.empty((tokens * chosen, 4), "u32"), recorder.empty((tokens, chosen)))
    ROUTE.record(
        recorder,
        tokens,
        label="experts_route",
        cost=tokens * routing_cost(experts),
        template={"experts": power_of_two(experts), "size": 128 if family_of(recorder.device).cooperative else 32},
        logits=logits,
        scales=scales,
        tiles=routing.choices,
        weights=routing.weights,
        tokens=tokens,
        count=experts,
        chosen=chosen,
        summed=chosen if renormalize else experts,
    )
    return routing


def record_routing_backward(
    recorder: CommandRecorder,
    grad_weights: Tensor,
    logits: Tensor,
    routing: Routing,
    grouping: Grouping,
    *,
    renormalize: bool,
    scale: float,
) -> Tensor:
    """The gradient of the logits, times `scale`. `grad_weights` has a value for each place."""
    tokens, experts = logits.shape
    grad_logits = recorder.empty(logits.shape)
    ROUTE_BACKWARD.record(
        recorder,
        groups(logits.size, 64),
        label="experts_route_backward",
        cost=tokens * routing_cost(experts),
        template={"renormalize": renormalize},
        choices=routing.choices,
        places=grouping.places,
        logits=logits,
        weights=routing.weights,
        grad_weights=grad_weights,
        grad_logits=grad_logits,
        tokens=tokens,
        count=experts,
        chosen=routing.weights.shape[1],
        scale=scale,
    )
    return grad_logits


def record_grouping(recorder: CommandRecorder, routing: Routing, experts: int, tile_size: int) -> Grouping:
    pairs = routing.weights.size
    most_tiles = (pairs + experts * (tile_size - 1)) // tile_size  # Each expert may end in a tile of one pair.
    grouping = Grouping(
        tiles=recorder.empty((most_tiles, 4), "u32"),
        places=recorder.empty(pairs, "u32"),
        tokens=recorder.empty(pairs, "u32"),
    )
    GROUP.record(
        recorder,
        experts,
        label="experts_group",
        choices=routing.choices,
        places=grouping.places,
        tokens=grouping.tokens,
        tiles=grouping.tiles,
        pairs=pairs,
        chosen=routing.weights.shape[1],
        tile_size=tile_size,
    )
    return grouping


def record_sorted_rows(recorder: CommandRecorder, rows: Tensor, grouping: Grouping) -> Tensor:
    """From a row for each token, a row for each place."""
    return record_gather(recorder, rows, grouping.tokens, recorder.empty((grouping.tokens.size, rows.shape[1])))


def record_mix(
    recorder: CommandRecorder,
    results: Tensor,
    routing: Routing,
    grouping: Grouping | None,
    scale: float,
    *,
    shared_output: Tensor | None = None,
    shared_gate: Tensor | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """residual + scale · (Σ weight · result + shared_gate · shared_output). With `grouping`, `results` are sorted."""
    tokens, chosen = routing.weights.shape
    output = recorder.empty((tokens, results.shape[1]))
    MIX.record(
        recorder,
        groups(output.size, 64),
        label="experts_mix",
        results=results,
        weights=routing.weights,
        places=grouping.places if grouping else None,
        shared_output=shared_output,
        shared_gate=shared_gate,
        residual=residual,
        output=output,
        tokens=tokens,
        columns=results.shape[1],
        chosen=chosen,
        scale=scale,
    )
    return output
