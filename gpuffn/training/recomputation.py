"""The forward pass keeps only what enters each layer. The backward pass runs each layer again, on a tape of its own."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any, NamedTuple

from gpuffn.models.batch import Batch, Packing
from gpuffn.ops.common import recorder
from gpuffn.ops.gradients import backpropagate
from gpuffn.runtime.tape import Tape
from gpuffn.runtime.tensor import Tensor, zeros
from gpuffn.training.adapters import LayerFactors

Shared = dict[object, tuple[Any, Any]]
"""The keys and values that later layers read too, or their gradients."""


class Kept:
    """Memory for what must last from one recording to the next. Packs of every size share it."""

    def __init__(self, tokens: int) -> None:
        self._tokens, self._tensors = tokens, dict[Hashable, Tensor]()

    def __call__(self, name: Hashable, values: Tensor) -> Tensor:
        if name not in self._tensors:
            self._tensors[name] = zeros((self._tokens, *values.shape[1:]), device=values.device)
        recorder().move(values, kept := self._tensors[name].span(0, *values.shape))
        return kept


class Call(NamedTuple):
    """One layer's, in a forward pass."""

    layer: Any
    factors: LayerFactors
    x: Tensor
    batch: Batch
    shared: Shared
    options: dict[str, Any]

    def run(self) -> tuple[Tensor, Shared]:
        """Its output, and the keys and values that it adds."""
        assert isinstance(self.batch.positions, Packing)
        packing = replace(self.batch.positions, shared=dict(self.shared))
        y = self.layer(self.x, replace(self.batch, positions=packing), None, **self.options)
        return y, {key: pair for key, pair in packing.shared.items() if key not in self.shared}

    def backward(self, grad: Tensor, shared_grads: Shared, is_first: bool) -> Tensor | None:
        """Adds to its factors' gradient and to `shared_grads`, and returns its input's."""
        reads = [each for pair in self.shared.values() for each in pair]
        watched = [self.factors.values, *reads, *([] if is_first else [self.x])]
        y, added = (tape := Tape(watched)).run(self.run)
        commands = recorder().commands
        while getattr(commands[-1], "label", "") == "ffn_down":  # where that product ends the layer, nothing reads it
            commands.pop()
        seeds = [each for key, pair in added.items() for each in zip(pair, shared_grads.pop(key, ()), strict=False)]
        grads = iter(backpropagate(tape, [(y, grad), *seeds], watched[1:], frees=True))
        for key in self.shared:
            new: tuple[Any, Any] = next(grads), next(grads)
            if new[0] is not None:
                old = shared_grads.get(key)
                shared_grads[key] = (old[0] + new[0], old[1] + new[1]) if old else new
        return next(grads, None)


class Recomputed:
    """Stands for a layer in a decoder, and notes each call of it in `calls`."""

    def __init__(self, layer: Any, factors: LayerFactors, kept: Kept, calls: list[Call]) -> None:
        self._layer, self._factors, self._kept, self._calls = layer, factors, kept, calls

    def __call__(self, x: Tensor, batch: Batch, cache: None, **options: Any) -> Tensor:
        assert isinstance(batch.positions, Packing)
        index, kept, shared = len(self._calls), self._kept, batch.positions.shared
        options = {
            name: kept((index, name), each) if isinstance(each, Tensor) else each for name, each in options.items()
        }
        self._calls.append(call := Call(self._layer, self._factors, kept(index, x), batch, dict(shared), options))
        y, added = call.run()
        shared |= {key: (kept((key, 0), keys), kept((key, 1), values)) for key, (keys, values) in added.items()}
        return y
