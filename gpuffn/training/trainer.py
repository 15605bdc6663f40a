"""A run's state on the device, and the graphs that change it. On a device that only counts, it gives the memory plan."""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

import numpy as np

from gpuffn.engine.graphs import Graphs
from gpuffn.engine.packing import PackedInputs
from gpuffn.engine.profile import Profiler
from gpuffn.io.lora import Pair
from gpuffn.kernels.gather import NO_ROW, record_gather
from gpuffn.kernels.operands import chunks, groups
from gpuffn.kernels.optim.clipping import record_norm, record_scale
from gpuffn.models.decoder import Decoder
from gpuffn.models.lora import linears, reordered, twin
from gpuffn.ops.common import recorder
from gpuffn.ops.gradients import value_and_grad
from gpuffn.ops.losses import cross_entropy
from gpuffn.optim import AdamW, Rprop
from gpuffn.runtime.elementwise import record_elementwise
from gpuffn.runtime.graph import Graph
from gpuffn.runtime.tensor import Tensor, zeros
from gpuffn.training.adapters import LayerFactors
from gpuffn.training.recomputation import Call, Kept, Recomputed, Shared
from gpuffn.training.settings import Settings
from gpuffn.training.turns import Tokens
from gpuffn.verify.proof import proven
from gpuffn.verify.uses import TrainingUse

T = TypeVar("T")
_TILE = 16
_SIZES = 4  # of packs. Each has graphs of its own, which take time to record.
_LOGITS_AT_ONCE = 1 << 24


class Trainer:
    def __init__(
        self,
        decoder: Decoder,
        pairs: Mapping[str, Pair],
        settings: Settings,
        most_tokens: int,
        scratch: Sequence[int] = (),
    ) -> None:
        self._base, self._settings, device = decoder, settings, decoder.device
        self._unit = _TILE * groups(most_tokens, _TILE * _SIZES)
        self._most = self._unit * groups(most_tokens, self._unit)
        self._most_rows = min(self._most, max(_TILE, min(256, _LOGITS_AT_ONCE // decoder.vocabulary) // _TILE * _TILE))
        self._use = TrainingUse(tuple(sorted({dtype for each in linears(decoder) for dtype in each.dtypes})))
        self._key, self._kept, self._calls = zeros(2, "u32", device=device), Kept(self._most), list[Call]()

        self._decoder, own = twin(decoder), reordered(pairs, decoder)
        factors = [LayerFactors(layer, own, settings.dropout, self._key) for layer in self._decoder.layers]
        vars(self._decoder)["layers"] = [
            Recomputed(layer, each, self._kept, self._calls)
            for layer, each in zip(self._decoder.layers, factors, strict=True)
        ]
        self._factors = [each for each in factors if each.views]
        self.values = [each.values for each in self._factors]
        self.optimizer = (
            AdamW(self.values, settings.lr, weight_decay=settings.weight_decay)
            if settings.optimizer == "adamw"
            # A batch's gradient is noisy, and a run of lucky signs must not make a step huge.
            else Rprop(self.values, settings.lr, step_sizes=(settings.lr / 1000, 10 * settings.lr))
        )
        self._output, self._grad = (zeros((self._most, decoder.config.hidden_size), device=device) for _ in range(2))
        self._loss, self._norm, self._share = (zeros((), device=device) for _ in range(3))
        self._rows, self._places = (zeros(size, "u32", device=device) for size in (self._most_rows, self._most))
        self._labels = zeros(self._most_rows, "i32", device=device)
        self.graphs = Graphs(device, scratch, Profiler())

    def pairs(self) -> dict[str, Pair]:
        """In transformers' order."""
        return reordered(
            {name: pair for each in self._factors for name, pair in each.pairs().items()}, self._base, back=True
        )

    def _graph(self, key: Hashable, record: Callable[[], T]) -> tuple[Graph, T]:
        with proven(self._base.device, self._use):
            return self.graphs.get(key, record)

    def _forward(self, tokens: int, trains: bool) -> tuple[Graph, tuple[PackedInputs, list[Call]]]:
        drops = trains and self._settings.dropout > 0

        def record() -> tuple[PackedInputs, list[Call]]:
            self._calls.clear()
            for each in self._factors:
                each.rate = self._settings.dropout * drops
            x = self._decoder((inputs := PackedInputs(self._base.device, tokens)).batch, None)
            recorder().move(x, self._output[:tokens])
            record_elementwise(recorder(), "fill", "a", [0.0], self._grad)
            return inputs, list(self._calls)

        return self._graph(("forward", tokens, drops), record)

    def _head(self, rows: int, trains: bool) -> Graph:
        """The loss of some rows. Only these have logits, so no tensor is tokens × vocabulary."""

        def record() -> None:
            x = record_gather(
                recorder(), self._output, self._rows[:rows], recorder().empty((rows, self._output.shape[1]))
            )

            def share() -> Tensor:
                return cross_entropy(self._decoder.logits(x), self._labels[:rows]) * self._share

            loss, grads = value_and_grad(share, [x]) if trains else (share(), [])
            recorder().copy(self._loss + loss, self._loss)
            for grad in grads:
                record_gather(recorder(), grad, self._places, self._grad, add=True)

        return self._graph(("head", rows, trains), record)[0]

    def _backward(self, tokens: int, calls: Sequence[Call]) -> Graph:
        def record() -> None:
            for each in self._factors:
                each.rate = self._settings.dropout
            first = next(index for index, call in enumerate(calls) if call.factors.views)
            grad: Tensor | None = self._grad[:tokens]
            shared: Shared = {}
            for call in reversed(calls[first:]):
                assert grad is not None
                grad = call.backward(grad, shared, call is calls[first])

        return self._graph(("backward", tokens), record)[0]

    def _record_clearing(self) -> None:
        for each in self._factors:
            record_elementwise(recorder(), "fill", "a", [0.0], each.grad)

    def _record_norm(self) -> None:
        recorder().copy(record_norm(recorder(), [each.grad for each in self._factors]), self._norm)

    def _record_update(self) -> None:
        if limit := self._settings.max_grad_norm:
            for each in self._factors:
                record_scale(recorder(), each.grad, each.grad, self._norm, limit)  # In place, it needs no memory.
        self.optimizer.step([each.grad for each in self._factors])

    def _run(self, pack: Sequence[Tokens], total: int, trains: bool) -> None:
        """`total` is the number of tokens over which the loss is a mean, in all the packs together."""
        ids, learned = (np.concatenate(each) for each in zip(*pack, strict=True))
        tokens = self._unit * groups(len(ids), self._unit)
        forward, (inputs, calls) = self._forward(tokens, trains)
        inputs.write([each.ids for each in pack])
        forward.replay()
        wanted = np.flatnonzero(learned)
        for first, count in chunks(len(wanted), self._most_rows):
            own, places, spare = (
                wanted[first : first + count],
                np.full(self._most, NO_ROW, np.uint32),
                self._most_rows - count,
            )
            places[own - 1] = np.arange(count)
            self._rows.write(np.pad(own - 1, (0, spare)))
            self._labels.write(np.pad(ids[own].astype(np.int32), (0, spare), constant_values=-100))
            self._places.write(places)
            self._share.write(count / total)
            self._head(_TILE * groups(count, _TILE), trains).replay()
        if trains:
            self._backward(tokens, calls).replay()

    def loss(self, packs: Iterable[Sequence[Tokens]], step: int | None = None) -> float:
        """The mean over all their tokens. For a `step` it also takes the gradient, and is NaN if that is not finite."""
        packs, trains = list(packs), step is not None
        total = sum(int(each.learned.sum()) for pack in packs for each in pack)
        self._loss.write(0.0)
        if trains:
            self._graph("clear", self._record_clearing)[0].replay()
        for index, pack in enumerate(packs):
            self._key.write(np.random.SeedSequence([self._settings.seed, 3, step or 0, index]).generate_state(2))
            self._run(pack, total, trains)
            self._base.device.synchronize()  # so that Ctrl-C never waits for more than a pack
        if trains:
            self._graph("norm", self._record_norm)[0].replay()
        return math.nan if trains and not math.isfinite(self._norm.item()) else self._loss.item()

    def update(self, step: int) -> None:
        if isinstance(self.optimizer, AdamW):
            self.optimizer.lr = self._settings.lr_at(step)
        self._graph("update", self._record_update)[0].replay()

    def rehearse(self) -> list[int]:
        """Record the largest step. Returns the sizes of its scratch buffers."""
        _, (_, calls) = self._forward(self._most, True)
        self._head(self._most_rows, True)
        self._backward(self._most, calls)
        self._graph("update", self._record_update)
        return [storage.nbytes for storage in self.graphs.pool.free]
