"""The factors that are trained, and their place in a decoder."""

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from gpuffn import nn
from gpuffn.errors import ArgumentError, UnsupportedError
from gpuffn.io.lora import LoRA, Pair
from gpuffn.models.base import Decoder
from gpuffn.models.lora import projection_shapes, projections_of, without_lora
from gpuffn.nn.trees import rebuilt
from gpuffn.ops.dropout import dropout
from gpuffn.ops.lora import Term
from gpuffn.runtime.tensor import Tensor, tensor, zeros
from gpuffn.training.settings import Settings

RANK = 8
ALPHA = 16
_USUAL = {"q_proj", "k_proj", "v_proj", "qkv_proj", "o_proj", "gate_proj", "up_proj", "gate_up_proj", "down_proj"}


def _kind(name: str) -> str:
    return name.rpartition(".")[2]


def named_layers(decoder: Decoder) -> dict[str, nn.Module]:
    names = {id(module): name for name, module in decoder.named_modules()}
    return {names[id(layer)]: layer for layer in decoder.layers}


def _continued(lora: LoRA, shapes: Mapping[str, object], settings: Settings) -> dict[str, Pair]:
    if outside := sorted(lora.pairs.keys() - shapes.keys()):
        raise UnsupportedError(f"{lora.name} changes {outside[0]}, which is outside the layers that are trained")
    own: dict[str, Collection[object]] = {
        "rank": {len(pair.a) for pair in lora.pairs.values()},
        "alpha": {round(pair.scale * len(pair.a), 9) for pair in lora.pairs.values()},
        "targets": [sorted(set(map(_kind, lora.pairs)))],
    }
    for name, values in own.items():
        asked = getattr(settings, name)
        if asked is not None and [asked] != list(values):
            raise ArgumentError(
                f"Training goes on with the model's LoRA, so {name} must be left out or its own, got {asked}"
            )
    return dict(lora.pairs)


def _targets(kinds: set[str], settings: Settings) -> Collection[str]:
    """By default they are the projections of attention and of the MLP. Where those have other names, they are all."""
    if unknown := set(settings.targets or ()) - kinds:
        raise ArgumentError(f"targets must be among {', '.join(sorted(kinds))}, got {', '.join(sorted(unknown))}")
    has_usual_names = "o_proj" in kinds and any(kind in kinds for kind in ("q_proj", "qkv_proj"))
    return settings.targets or (_USUAL if has_usual_names else kinds)


def starting_pairs(decoder: Decoder, lora: LoRA | None, settings: Settings) -> dict[str, Pair]:
    """The model's own LoRA, or as in PEFT a random a and a b of zeros. A router is never trained."""
    layers = list(named_layers(without_lora(decoder)).items())
    shapes: dict[str, tuple[int, int]] = {}
    for name, layer in layers[-settings.layers :] if settings.layers else layers:
        shapes |= projection_shapes(layer, name, exact_too=False)
    if lora:
        return _continued(lora, shapes, settings)
    targets = _targets(set(map(_kind, shapes)), settings)
    rng = np.random.default_rng([settings.seed, 2])
    rank = settings.rank or RANK
    pairs = {}
    for name, (rows, columns) in shapes.items():
        if _kind(name) in targets:
            a = (rng.random((rank, columns), np.float32) * 2 - 1) * columns**-0.5
            pairs[name] = Pair(a, np.zeros((rows, rank), np.float32), (settings.alpha or ALPHA) / rank)
    return pairs


class SharedDropout:
    """The dropout of all the LoRA's inputs. Each projection draws its masks from a stream of its own under one key."""

    def __init__(self, names: Collection[str], key: Tensor) -> None:
        self.rate = 0.0
        self.key = key
        self._streams = {name: index for index, name in enumerate(sorted(names))}

    def __call__(self, name: str, x: Tensor) -> Tensor:
        return dropout(x, self.rate, self.key, self._streams[name]) if self.rate else x


class LayerFactors:
    """The factors of one layer, in one tensor, so that the optimizer needs few bindings. Checkpoints hold that tensor."""

    def __init__(self, pairs: Mapping[str, Pair], shared_dropout: SharedDropout) -> None:
        self._pairs = pairs
        self._dropout = shared_dropout
        self._starts: dict[str, int] = {}
        arrays = [np.zeros(0, np.float32)]
        size = 0
        for name, (a, b, _) in pairs.items():
            self._starts[name] = size
            arrays += [a.ravel(), b.ravel()]
            size += a.size + b.size
        self.values = tensor(np.concatenate(arrays), device=shared_dropout.key.device)
        self.grad = zeros(size, device=shared_dropout.key.device)

    def _views(self, flat: Tensor, name: str) -> tuple[Tensor, Tensor]:
        a, b, _ = self._pairs[name]
        start = self._starts[name]
        return flat.span(start, *a.shape), flat.span(start + a.size, *b.shape)

    def pairs(self) -> dict[str, Pair]:
        """Read the factors as they are now."""
        flat = self.values.numpy()
        result = {}
        for name, (a, b, scale) in self._pairs.items():
            own = flat[self._starts[name] :][: a.size + b.size]
            result[name] = Pair(own[: a.size].reshape(a.shape), own[a.size :].reshape(b.shape), scale)
        return result

    def term(self, rows: nn.Rows, columns: range) -> Term | None:
        """What it adds to the outputs `columns`, which are some rows of a projection."""
        if rows.name not in self._pairs:
            return None
        taken = slice(rows.first, rows.first + rows.count)
        a, b = self._views(self.values, rows.name)
        grad_a, grad_b = self._views(self.grad, rows.name)
        own_dropout = functools.partial(self._dropout, rows.name)
        return Term(a, b[taken], self._pairs[rows.name].scale, columns, own_dropout, (grad_a, grad_b[taken]))


def layer_factors(decoder: Decoder, pairs: Mapping[str, Pair], shared_dropout: SharedDropout) -> list[LayerFactors]:
    """The factors of each layer of a decoder that has no LoRA."""
    factors = []
    for name, layer in named_layers(decoder).items():
        own = {each: pairs[each] for each in projection_shapes(layer, name) if each in pairs}
        factors.append(LayerFactors(own, shared_dropout))
    return factors


def with_factors(decoder: Decoder, factors: Sequence[LayerFactors]) -> Decoder:
    """A copy of the decoder, with a LoRA around each linear layer that has some of these factors."""

    def wrap(name: str, module: Any) -> Any:
        if not isinstance(module, nn.Linear):
            return module
        found = (each.term(*projection) for projection in projections_of(name, module) for each in factors)
        terms = [term for term in found if term]
        return nn.LoRA.of_terms(module, terms) if terms else module

    return rebuilt(decoder, wrap)
