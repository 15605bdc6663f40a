"""A decoder's layers under `gf.checkpoint`, with the forward pass in one graph and the backward pass in another.

All graphs share their scratch memory, and others run between those two. So whatever passes from one layer to the next is
copied into memory that is set aside.
"""

import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from gpuffn.errors import UnsupportedError
from gpuffn.nn import PackedBatch
from gpuffn.ops.checkpoint import checkpoint
from gpuffn.ops.common import recorder
from gpuffn.ops.gradients import backpropagate
from gpuffn.ops.opaque import map_tensors
from gpuffn.runtime.memory import Memory
from gpuffn.runtime.storage import Storage
from gpuffn.runtime.tape import Tape, track
from gpuffn.runtime.tensor import Tensor, zeros

T = TypeVar("T")
SharedKeysAndValues = dict[object, tuple[Tensor, Tensor]]


class _KeptMemory:
    """Memory for the tensors that last from the forward pass to the backward pass. Packs of every size share it."""

    def __init__(self, most_tokens: int) -> None:
        self._most_tokens = most_tokens
        self._by_name: dict[Hashable, Tensor] = {}
        self.by_storage: dict[Storage, Tensor] = {}

    def keep(self, name: Hashable, value: T) -> T:
        """`value` with each of its tensors in kept memory. Each has a row for every token."""
        positions = itertools.count()
        kept: T = map_tensors(lambda tensor: self._keep_tensor((name, next(positions)), tensor), value)
        return kept

    def _keep_tensor(self, name: Hashable, tensor: Tensor) -> Tensor:
        if tensor.memory.storage in self.by_storage:
            return tensor
        if name not in self._by_name:
            largest = zeros((self._most_tokens, *tensor.shape[1:]), tensor.dtype, device=tensor.device)
            self._by_name[name] = largest
            self.by_storage[largest.memory.storage] = largest
        # The copy is a new result, like any op's, so a checkpoint's second run leaves it out.
        memory = Memory(tensor.device, self._by_name[name].memory.storage, tensor.nbytes, recorder().status)
        copy = Tensor(memory, tensor.shape, tensor.dtype)
        recorder().move(tensor, copy)
        track([tensor], [copy], lambda grads, _: grads)
        return copy


class _CheckpointedLayer:
    """Stands for a layer in a decoder."""

    def __init__(self, index: int, layer: Any, factors: Tensor, kept: _KeptMemory) -> None:
        self._index = index
        self._layer = layer
        self._factors = factors
        self._kept = kept

    def __call__(self, x: Tensor, batch: PackedBatch, **options: Any) -> Tensor:
        def run(
            x: Tensor, shared: SharedKeysAndValues, options: dict[str, Any], factors: Tensor
        ) -> tuple[Tensor, SharedKeysAndValues]:
            """The layer's output, and the keys and values that it adds for later layers."""
            own_batch = replace(batch, shared=dict(shared))
            y = self._layer(x, own_batch, **options)
            added = {key: pair for key, pair in own_batch.shared.items() if key not in shared}
            return self._kept.keep((self._index, "results"), (y, added))

        x, options = self._kept.keep((self._index, "arguments"), (x, options))
        # The factors are an argument because a LoRA may tell the tape only of short-lived views of them.
        output, added = checkpoint(run)(x, dict(batch.shared), options, self._factors)
        batch.shared.update(added)
        return output


class ForwardPass(NamedTuple):
    tape: Tape
    output: Tensor

    def record_backward(self, grad_output: Tensor) -> None:
        """The LoRA's rules add to the factors' gradients in place, so there is no result."""
        backpropagate(self.tape, [(self.output, grad_output)], [])


class Recomputation:
    """`factors` has the trained values of each layer. A decoder must call this object's `layers` in place of its own."""

    output: Tensor
    """Its first rows have the output of the last forward pass that ran, whatever the size of its pack."""

    def __init__(self, layers: Sequence[Any], factors: Sequence[Tensor], most_tokens: int) -> None:
        self._trained = [each for each in factors if each.size]
        self._kept = _KeptMemory(most_tokens)
        self.layers = [
            _CheckpointedLayer(index, layer, factors[index], self._kept) for index, layer in enumerate(layers)
        ]

    def record_forward(self, call_decoder: Callable[[], Tensor]) -> ForwardPass:
        tape = Tape(self._trained)
        output = tape.run(lambda: self._kept.keep("output", call_decoder()))
        self.output = self._kept.by_storage[output.memory.storage]
        for memory in tape.saved:
            if memory.origin is recorder().status and memory.storage not in self._kept.by_storage:
                raise UnsupportedError(
                    "Fine-tuning needs a model whose gradient reads only what its layers get as arguments, "
                    "and this one computes such a value outside them"
                )
        # A tape refuses saved values that were written since it was recorded, as every update does to the factors. Here
        # the forward graph is replayed before each backward pass, so they are never out of date.
        tape.steps = [step._replace(saved=()) for step in tape.steps]
        return ForwardPass(tape, output)
