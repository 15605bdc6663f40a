"""A run's state on the device, and the graphs that change it. On a device that only counts, it gives the memory plan."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from gpuffn.checks import Array
from gpuffn.engine.graphs import Graphs
from gpuffn.engine.packing import PackedInputs
from gpuffn.engine.profile import Profiler
from gpuffn.io.lora import Pair
from gpuffn.kernels.gather import NO_ROW, record_gather
from gpuffn.models.base import Decoder
from gpuffn.models.lora import reordered_pairs, without_lora
from gpuffn.nn.trees import rebuilt
from gpuffn.ops.common import recorder
from gpuffn.ops.gradients import value_and_grad
from gpuffn.ops.indexing import embedding
from gpuffn.ops.losses import cross_entropy
from gpuffn.optim import AdamW, Rprop, clip_grad_norm
from gpuffn.optim.clipping import grad_norm
from gpuffn.runtime.device import Device
from gpuffn.runtime.graph import Graph
from gpuffn.runtime.tensor import Tensor, zeros
from gpuffn.training.adapters import SharedDropout, layer_factors, named_layers, with_factors
from gpuffn.training.recomputation import ForwardPass, Recomputation
from gpuffn.training.settings import Settings
from gpuffn.training.turns import Tokens

_TILE = 16
_PACK_SIZES = 4
"""A pack is padded to one of so many sizes. Each size has graphs of its own, which take time to record."""
_MOST_LOGITS = 1 << 24
_MOST_HEAD_ROWS = 256
_IGNORED_LABEL = -100
_DROPOUT_STREAM = 3
"""It sets dropout's keys apart from the other draws that come from the run's seed."""


def _rounded_up(count: int, unit: int) -> int:
    return math.ceil(count / unit) * unit


def _optimizer(values: Sequence[Tensor], settings: Settings) -> AdamW | Rprop:
    if settings.optimizer == "adamw":
        return AdamW(values, settings.lr, weight_decay=settings.weight_decay)
    # A batch's gradient is noisy, and a run of lucky signs must not make a step huge.
    return Rprop(values, settings.lr, step_sizes=(settings.lr / 1000, 10 * settings.lr))


class _HeadInputs:
    """The rows of a pack whose loss is taken at once."""

    def __init__(self, device: Device, most_tokens: int, vocabulary: int) -> None:
        fitting = min(_MOST_HEAD_ROWS, _MOST_LOGITS // vocabulary) // _TILE * _TILE
        self.most_rows = min(most_tokens, max(_TILE, fitting))
        self.rows = zeros(self.most_rows, "u32", device=device)
        self.labels = zeros(self.most_rows, "i32", device=device)
        self.places = zeros(most_tokens, "u32", device=device)
        """For each token of the pack, its place among the rows, or `NO_ROW`."""
        self.share = zeros((), device=device)
        """The weight of these rows' mean in the loss."""

    def write(self, rows: Array, labels: Array, share: float) -> None:
        padding = 0, self.most_rows - len(rows)
        places = np.full(self.places.size, NO_ROW, np.uint32)
        places[rows] = np.arange(len(rows))
        self.rows.write(np.pad(rows, padding))
        self.labels.write(np.pad(labels.astype(np.int32), padding, constant_values=_IGNORED_LABEL))
        self.places.write(places)
        self.share.write(share)


class _Forward(NamedTuple):
    graph: Graph
    inputs: PackedInputs
    taped: ForwardPass


class Trainer:
    def __init__(
        self,
        decoder: Decoder,
        pairs: Mapping[str, Pair],
        settings: Settings,
        most_tokens: int,
        scratch: Sequence[int] = (),
    ) -> None:
        device = decoder.device
        self._base = decoder
        self._settings = settings
        self._size_unit = _rounded_up(most_tokens, _TILE * _PACK_SIZES) // _PACK_SIZES
        self._most_tokens = _rounded_up(most_tokens, self._size_unit)
        self._dropout = SharedDropout(pairs, zeros(2, "u32", device=device))

        base = without_lora(decoder)
        factors = layer_factors(base, reordered_pairs(pairs, decoder.stored_orders), self._dropout)
        adapted = with_factors(base, factors)
        self._recomputation = Recomputation(adapted.layers, [each.values for each in factors], self._most_tokens)
        checkpointed = dict(zip(named_layers(adapted), self._recomputation.layers, strict=True))
        self._decoder = rebuilt(adapted, checkpointed.get)

        self._factors = [each for each in factors if each.values.size]
        self.values = [each.values for each in self._factors]
        self._grads = [each.grad for each in self._factors]
        self.optimizer = _optimizer(self.values, settings)
        self._head_inputs = _HeadInputs(device, self._most_tokens, decoder.vocabulary)
        self._grad_output = zeros((self._most_tokens, decoder.hidden_size), device=device)
        self._loss = zeros((), device=device)
        self._grad_norm = zeros((), device=device)
        self.graphs = Graphs(device, scratch, Profiler())

    def pairs(self) -> dict[str, Pair]:
        """The LoRA's factors as they are now, in transformers' order."""
        pairs = {name: pair for each in self._factors for name, pair in each.pairs().items()}
        return reordered_pairs(pairs, self._base.stored_orders, back=True)

    def _forward(self, tokens: int, trains: bool) -> _Forward:
        """Without dropout, one graph serves both training and evaluation."""
        rate = self._settings.dropout if trains else 0.0

        def record() -> tuple[PackedInputs, ForwardPass]:
            self._dropout.rate = rate
            inputs = PackedInputs(self._base.device, tokens)
            taped = self._recomputation.record_forward(lambda: self._decoder(inputs.batch))
            self._grad_output[...] = 0.0
            return inputs, taped

        graph, (inputs, taped) = self.graphs.get(("forward", tokens, rate), record)
        return _Forward(graph, inputs, taped)

    def _head(self, rows: int, trains: bool) -> Graph:
        """The loss of some rows. Only these have logits, so no tensor is tokens × vocabulary."""
        inputs = self._head_inputs

        def record() -> None:
            x = embedding(inputs.rows[:rows], self._recomputation.output)

            def share_of_loss() -> Tensor:
                return cross_entropy(self._decoder.logits(x), inputs.labels[:rows], _IGNORED_LABEL) * inputs.share

            if not trains:
                self._loss += share_of_loss()
                return
            loss, (grad,) = value_and_grad(share_of_loss, [x])
            self._loss += loss
            # No public op adds rows in place with one dispatch.
            record_gather(recorder(), grad, inputs.places, self._grad_output, add=True)

        return self.graphs.get(("head", rows, trains), record)[0]

    def _backward(self, tokens: int, forward: _Forward) -> Graph:
        def record() -> None:
            self._dropout.rate = self._settings.dropout
            forward.taped.record_backward(self._grad_output[:tokens])

        return self.graphs.get(("backward", tokens), record)[0]

    def _clearing(self) -> Graph:
        def record() -> None:
            for grad in self._grads:
                grad[...] = 0.0

        return self.graphs.get("clear", record)[0]

    def _clipping(self) -> Graph:
        def record() -> None:
            limit = self._settings.max_grad_norm
            norm = clip_grad_norm(self._grads, limit, in_place=True).norm if limit else grad_norm(self._grads)
            self._grad_norm.write(norm)

        return self.graphs.get("clip", record)[0]

    def _update(self) -> Graph:
        return self.graphs.get("update", lambda: self.optimizer.step(self._grads))[0]

    def _run_pack(self, pack: Sequence[Tokens], learned_tokens: int, trains: bool) -> None:
        """`learned_tokens` is the number of tokens over which the loss is a mean, in all the packs together."""
        ids = np.concatenate([each.ids for each in pack])
        tokens = _rounded_up(len(ids), self._size_unit)
        forward = self._forward(tokens, trains)
        forward.inputs.write([each.ids for each in pack])
        forward.graph.replay()

        learned = np.flatnonzero(np.concatenate([each.learned for each in pack]))
        most_rows = self._head_inputs.most_rows
        for first in range(0, len(learned), most_rows):
            positions = learned[first : first + most_rows]
            # The row before a token predicts it.
            self._head_inputs.write(positions - 1, ids[positions], len(positions) / learned_tokens)
            self._head(_rounded_up(len(positions), _TILE), trains).replay()
        if trains:
            self._backward(tokens, forward).replay()

    def loss(self, packs: Iterable[Sequence[Tokens]], step: int | None = None) -> float:
        """The mean loss over all the packs' learned tokens.

        For a `step` it also takes the gradient and clips it, and the result is NaN if that gradient is not finite.
        """
        packs = list(packs)
        trains = step is not None
        learned_tokens = sum(int(each.learned.sum()) for pack in packs for each in pack)
        self._loss.write(0.0)
        if trains:
            self._clearing().replay()
        for index, pack in enumerate(packs):
            seeds = np.random.SeedSequence([self._settings.seed, _DROPOUT_STREAM, step or 0, index])
            self._dropout.key.write(seeds.generate_state(2))
            self._run_pack(pack, learned_tokens, trains)
            self._base.device.synchronize()  # Ctrl-C then never waits for more than a pack.
        if trains:
            self._clipping().replay()
            if not math.isfinite(self._grad_norm.item()):
                return math.nan
        return float(self._loss.item())

    def update(self, step: int) -> None:
        """Change the LoRA by the gradient that `loss` took last."""
        if isinstance(self.optimizer, AdamW):
            self.optimizer.lr = self._settings.lr_at(step)
        self._update().replay()

    def rehearse(self) -> None:
        """Record the largest step without running it."""
        forward = self._forward(self._most_tokens, trains=True)
        self._head(self._head_inputs.most_rows, trains=True)
        self._backward(self._most_tokens, forward)
        self._clipping()
        self._update()
