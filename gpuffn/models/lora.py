"""A LoRA on a decoder. The result is another decoder, which shares the first one's weights."""

import copy
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

import numpy as np

from gpuffn.errors import FileError, UnsupportedError
from gpuffn.io.gguf.names import PERMUTED
from gpuffn.io.lora import LoRA, Pair
from gpuffn.kernels.lora import Factors, record_lora
from gpuffn.kernels.matmul import Norm
from gpuffn.kernels.problem import Problem
from gpuffn.kernels.stages import current_stage
from gpuffn.models.decoder import Decoder
from gpuffn.models.layers import Linear, RMSNorm
from gpuffn.models.llama import MLP, LlamaConfig
from gpuffn.models.row_orders import gguf_orders
from gpuffn.nn.module import Module
from gpuffn.ops.common import recorder
from gpuffn.ops.linear import linear
from gpuffn.runtime.tensor import Tensor
from gpuffn.verify.proof import proven
from gpuffn.verify.uses import LoRAUse, MatmulUse


class LowRank:
    """b · a · norm(x) + bias"""

    def __init__(self, factors: Factors) -> None:
        self._factors = factors

    def __call__(self, x: Tensor, norm: RMSNorm | None, bias: Tensor | None) -> Tensor:
        if self._factors.suit_one_dispatch(x):
            with proven(x.device, LoRAUse(norm is not None, bias is not None)):
                return record_lora(recorder(), x, self._factors, Norm(norm.weight, norm.eps) if norm else None, bias)
        for weight, own_norm, own_bias in [(self._factors.a, norm, None), (self._factors.b, None, bias)]:
            problem = Problem(len(x), weight.shape[0], weight.shape[1], ("f32",), False, stage=current_stage())
            with proven(x.device, MatmulUse(problem, own_norm is not None, own_bias is not None)):
                x = linear(x, weight, own_bias, norm=own_norm, label="lora")
        return x


def twin(value: Any) -> Any:
    """A tree of new modules, with the same weights and no LoRA."""
    if type(value) is list:
        return [twin(each) for each in value]
    if not isinstance(value, Module):
        return value
    other = copy.copy(value)
    vars(other).update({name: twin(each) for name, each in vars(value).items()})
    if isinstance(other, Linear):
        other.adapter = None
    return other


def linears(module: Module) -> Iterator[Linear]:
    return (each for _, each in module.named_modules() if isinstance(each, Linear))


def projections(module: Module) -> dict[str, tuple[int, int]]:
    """The shape of each, by its name in the checkpoint. One may be spread over several `Linear`s, or share one."""
    rows = ((each, layer.in_features) for layer in linears(module) for each in layer.sources)
    shapes: dict[str, tuple[int, int]] = {}
    for each, columns in rows:
        shapes[each.name] = max(shapes.get(each.name, (0, 0)), (each.first + each.count, columns))
    return shapes


def reordered(
    pairs: Mapping[str, Pair], decoder: Decoder, architecture: str | None = None, back: bool = False
) -> dict[str, Pair]:
    """From transformers' order to that of a GGUF `architecture`, or by default to the decoder's own; or `back`."""
    config: Any = decoder.config
    is_llama = isinstance(config, LlamaConfig)
    is_permuted = architecture in PERMUTED if architecture else is_llama and config.rope.interleaved
    if not (is_permuted or architecture or getattr(config, "linear_tiled_heads", False)):
        return dict(pairs)
    result = {}
    for name, (a, b, scale) in pairs.items():
        orders = gguf_orders(
            name, (len(b), a.shape[1]), config, config.heads[0].size if is_permuted and is_llama else None
        )
        rows, columns = map(np.argsort, orders) if back else orders
        result[name] = Pair(a[:, columns], b[rows], scale)
    return result


def fitted(lora: LoRA, decoder: Decoder) -> LoRA:
    """`lora` in transformers' order, once it is known to fit the decoder."""
    shapes, pairs, base = projections(decoder), {}, decoder.config.origin
    for name, pair in lora.pairs.items():
        if "expert" in name and name not in shapes:
            raise UnsupportedError(f"{lora.name} changes {name}, and a LoRA on experts is not implemented")
        if name in shapes and shapes[name] == (len(pair.b), pair.a.shape[1]):
            pairs[name] = pair
        elif not _is_never_run(name, decoder):
            found = f"has the shape {shapes[name]}" if name in shapes else "is not a projection that can take one"
            raise FileError(
                f"{lora.name} does not fit {base}: it is for {name} of {(len(pair.b), pair.a.shape[1])}, which {found}"
            )
    if not pairs:
        raise FileError(f"{lora.name} does not fit {base}: it changes none of the text model's weights")
    return LoRA(
        lora.name, reordered(pairs, decoder, lora.gguf_architecture, back=True) if lora.gguf_architecture else pairs
    )


def _is_never_run(name: str, decoder: Decoder) -> bool:
    """Gemma 4's late layers have projections for keys and values, and read those of earlier layers."""
    match, layers = re.fullmatch(r"layers\.([0-9]{1,4})\.self_attn\.[kv]_proj", name), len(decoder.layers)
    return bool(match and getattr(decoder.config, "first_kv_shared_layer", layers) <= int(match[1]) < layers)


def _low_rank(layers: Sequence[Linear], pairs: Mapping[str, Pair]) -> LowRank | None:
    """For one layer, or for a gate and an up projection, whose outputs then alternate."""
    taken: dict[str, list[tuple[range, range]]] = {}
    for turn, layer in enumerate(layers):
        starts = itertools.accumulate((each.count for each in layer.sources), initial=0)
        for (name, first, count), start in zip(layer.sources, starts, strict=False):
            places = range(start * len(layers) + turn, (start + count) * len(layers), len(layers))
            taken.setdefault(name, []).append((range(first, first + count), places))
    parts = []
    for name in (name for name in taken if name in pairs):
        rows, whole = (np.concatenate(each) for each in zip(*taken[name], strict=True))
        parts.append((pairs[name].a, pairs[name].b[rows] * pairs[name].scale, whole))
    width = len(layers) * layers[0].out_features
    return LowRank(Factors.joined(layers[0].parts[0].device, width, parts)) if parts else None


def with_lora(decoder: Decoder, lora: LoRA | None) -> Decoder:
    """`lora` is one that `fitted` gave. It takes the place of any that the decoder has."""
    if lora is None:
        return decoder
    pairs, decoder = reordered(lora.pairs, decoder), cast(Decoder, twin(decoder))
    groups = {layer: [layer] for layer in linears(decoder)}
    for mlp in (each for _, each in decoder.named_modules() if isinstance(each, MLP)):
        groups[mlp.gate_proj] += groups.pop(mlp.up_proj)
    for layer, group in groups.items():
        layer.adapter = _low_rank(group, pairs)
    return decoder
