"""The factors that are trained, and their part in a layer's products."""

import itertools
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from gpuffn.checks import Array
from gpuffn.errors import ArgumentError, UnsupportedError
from gpuffn.io.lora import LoRA, Pair
from gpuffn.kernels.lora_training import Projection
from gpuffn.models.decoder import Decoder
from gpuffn.models.layers import Linear, RMSNorm
from gpuffn.models.lora import linears, projections
from gpuffn.nn.module import Module
from gpuffn.ops.common import recorder
from gpuffn.ops.dropout import dropout
from gpuffn.runtime.elementwise import record_elementwise
from gpuffn.runtime.tape import track
from gpuffn.runtime.tensor import Tensor, tensor, zeros
from gpuffn.runtime.weight import Strided
from gpuffn.training.settings import Settings

RANK, ALPHA = 8, 16
_USUAL = ("q_proj", "k_proj", "v_proj", "qkv_proj", "o_proj", "gate_proj", "up_proj", "gate_up_proj", "down_proj")


def _kind(name: str) -> str:
    return name.rpartition(".")[2]


def _continued(lora: LoRA, shapes: Mapping[str, object], settings: Settings) -> dict[str, Pair]:
    if outside := sorted(lora.pairs.keys() - shapes.keys()):
        raise UnsupportedError(f"{lora.name} changes {outside[0]}, which is outside the layers that are trained")
    own: dict[str, Collection[object]] = {
        "rank": {len(pair.a) for pair in lora.pairs.values()},
        "alpha": {round(pair.scale * len(pair.a), 9) for pair in lora.pairs.values()},
        "targets": [sorted(set(map(_kind, lora.pairs)))],
    }
    for name, values in own.items():
        if (asked := getattr(settings, name)) is not None and [asked] != list(values):
            raise ArgumentError(
                f"Training goes on with the model's LoRA, so {name} must be left out or its own, got {asked}"
            )
    return dict(lora.pairs)


def starting_pairs(decoder: Decoder, lora: LoRA | None, settings: Settings) -> dict[str, Pair]:
    """The model's own LoRA, or as in PEFT a random a and a b of zeros."""
    shapes = {
        name: shape for layer in decoder.layers[-(settings.layers or 0) :] for name, shape in projections(layer).items()
    }
    if lora:
        return _continued(lora, shapes, settings)
    if unknown := set(settings.targets or ()) - (kinds := set(map(_kind, shapes))):
        raise ArgumentError(f"targets must be among {', '.join(sorted(kinds))}, got {', '.join(sorted(unknown))}")
    rng, rank, pairs = np.random.default_rng([settings.seed, 2]), settings.rank or RANK, {}
    for name, (rows, columns) in shapes.items():
        if _kind(name) in (settings.targets or _USUAL):
            a = (rng.random((rank, columns), np.float32) * 2 - 1) * columns**-0.5
            pairs[name] = Pair(a, np.zeros((rows, rank), np.float32), (settings.alpha or ALPHA) / rank)
    return pairs


class LayerFactors:
    """Those of one layer, in one tensor, so that the optimizer needs few bindings."""

    def __init__(self, layer: Module, pairs: Mapping[str, Pair], rate: float, key: Tensor) -> None:
        """It attaches itself to the layer. `rate` and `key` are dropout's."""
        own = {name: pairs[name] for name in projections(layer) if name in pairs}
        arrays = [each for pair in own.values() for each in pair[:2]]
        self._scales = {name: pair.scale for name, pair in own.items()}
        self._streams = {name: index for index, name in enumerate(sorted(pairs))}
        self._starts = list(itertools.accumulate((each.size for each in arrays), initial=0))
        self.values = tensor(np.concatenate([np.zeros(0, np.float32), *map(np.ravel, arrays)]), device=key.device)
        self.grad, self.rate, self._key = zeros(self.values.size, device=key.device), rate, key
        self.views = [self.values.span(start, *each.shape) for start, each in zip(self._starts, arrays, strict=False)]
        for each in linears(layer):
            each.is_trained = True
            if any(source.name in own for source in each.sources):
                each.adapter = _Adapter(self, each)

    def pairs(self) -> dict[str, Pair]:
        flat: list[Array] = np.split(self.values.numpy(), self._starts[1:-1]) if self.views else []
        arrays = iter(each.reshape(view.shape) for each, view in zip(flat, self.views, strict=True))
        return {name: Pair(next(arrays), next(arrays), scale) for name, scale in self._scales.items()}

    def projection(self, name: str, rows: slice) -> Projection | None:
        if name not in self._scales:
            return None
        index = 2 * list(self._scales).index(name)
        a, b = self.views[index : index + 2]
        grad_a, grad_b = (self.grad.span(each.start, *each.shape) for each in (a, b))
        return Projection(a, b[rows], grad_a, grad_b[rows], self._scales[name])

    def dropped(self, x: Tensor, name: str) -> Tensor:
        return dropout(x, self.rate, self._key, self._streams[name]) if self.rate else x


class _Adapter:
    """One step of the tape for all of a `Linear`'s projections. Its rule adds to the factors' gradient in place."""

    def __init__(self, factors: LayerFactors, layer: Linear) -> None:
        self._factors, self._width, self._label = factors, layer.out_features, layer.label
        starts = itertools.accumulate((each.count for each in layer.sources), initial=0)
        self._parts = [
            (name, range(start, start + count), factors.projection(name, slice(first, first + count)))
            for (name, first, count), start in zip(layer.sources, starts, strict=False)
        ]

    def __call__(self, x: Tensor, norm: RMSNorm | None, bias: Tensor | None) -> Tensor:
        x = norm(x) if norm else x
        x = x if x.is_contiguous else x.astype("f32")  # a copy that the tape sees
        gained, taken = recorder().empty((len(x), self._width)), []
        for name, columns, projection in self._parts:
            output = gained.restrided((len(x), len(columns)), gained.strides, columns.start)
            if projection:
                input = self._factors.dropped(x, name)
                taken.append((projection, input, projection.forward(recorder(), input, output, self._label), columns))
            else:
                record_elementwise(recorder(), "fill", "a", [0.0], output)
        inputs = list({id(input): input for _, input, _, _ in taken}.values())  # one, unless there is dropout

        def rule(grads: list[Any], wanted: list[bool]) -> list[Tensor | None]:
            grad = Strided.of(recorder().contiguous(grads[0]))
            results: dict[int, Tensor | None] = dict.fromkeys(map(id, inputs))
            for projection, input, low, columns in taken:
                grad_low = projection.backward(recorder(), input, low, grad.columns(columns.start, columns.stop))
                if wanted[0]:
                    results[id(input)] = projection.input_gradient(recorder(), grad_low, results[id(input)])
            return [*results.values(), None]

        track([*inputs, self._factors.values], [gained], rule, inputs)
        return gained if bias is None else gained + bias
