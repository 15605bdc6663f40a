"""A checkpoint's LoRAs on a decoder. The result is another decoder, which shares the first one's weights."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpuffn import nn
from gpuffn.errors import FileError, UnsupportedError
from gpuffn.io.checkpoint import Checkpoint
from gpuffn.io.gguf_table import TensorOrders
from gpuffn.io.lora import LoRA, Pair
from gpuffn.models.base import Decoder, modules_of
from gpuffn.nn.lora import Part
from gpuffn.nn.module import dotted
from gpuffn.nn.trees import rebuilt

_SHARED = (nn.RoPE,)  # A cache knows its table by this module, and one cache serves a decoder and its mixed twin.


def without_lora(decoder: Decoder) -> Decoder:
    return rebuilt(decoder, lambda _, value: value.base_layer if isinstance(value, nn.LoRA) else value, _SHARED)


def projections_of(name: str, layer: nn.Linear) -> Iterator[tuple[nn.Rows, range]]:
    """The checkpoint's projections in the layer `name`, under their whole names, each with its outputs in the layer."""
    if not isinstance(layer, nn.JoinedLinear):
        yield nn.Rows(name, layer.out_features, 0, layer.out_features), range(layer.out_features)
        return
    start = 0
    for rows in layer.projections:
        yield rows._replace(name=dotted(name.rpartition(".")[0], rows.name)), range(start, start + rows.count)
        start += rows.count


def projection_shapes(module: nn.Module, prefix: str = "", exact_too: bool = True) -> dict[str, tuple[int, int]]:
    """The shape of each projection, by its name in the checkpoint. The module, whose name is `prefix`, has no LoRA."""
    return {
        rows.name: (rows.total, layer.in_features)
        for name, layer in module.named_modules(prefix)
        if isinstance(layer, nn.Linear) and (exact_too or not layer.exact)
        for rows, _ in projections_of(name, layer)
    }


def reordered_pairs(pairs: Mapping[str, Pair], orders: TensorOrders | None, back: bool = False) -> dict[str, Pair]:
    """Put the factors from transformers' order of rows and columns into that of a GGUF, or `back`."""
    if orders is None:
        return dict(pairs)
    result = {}
    for name, (a, b, scale) in pairs.items():
        rows, columns = orders(f"{name}.weight", (len(b), a.shape[1]))
        if rows is not None:
            b = b[np.argsort(rows) if back else rows]
        if columns is not None:
            a = a[:, np.argsort(columns) if back else columns]
        result[name] = Pair(a, b, scale)
    return result


def fitted(lora: LoRA, decoder: Decoder, checkpoint: Checkpoint, config: Any) -> LoRA:
    """Check that a LoRA fits a decoder, and give it under the decoder's names and in transformers' order."""
    table = None
    if lora.gguf_architecture:
        table = checkpoint.family.table_of(lora.gguf_architecture)
        if not table:
            raise FileError(f"{lora.name} does not fit {checkpoint.name}: it is for {lora.gguf_architecture!r:.60}")
    shapes = projection_shapes(decoder)
    pairs = {}
    for stored_name, pair in lora.pairs.items():
        name = table.model_name(stored_name) if table else stored_name.removeprefix(checkpoint.family.prefix)
        if name == checkpoint.family.head:
            name = "lm_head"
        shape = len(pair.b), pair.a.shape[1]
        if shapes.get(name) == shape:
            pairs[name] = pair
        elif "expert" in name and name not in shapes:
            raise UnsupportedError(f"{lora.name} changes {name}, and a LoRA on experts is not implemented")
        elif name not in decoder.ignored:
            found = f"has the shape {shapes[name]}" if name in shapes else "is not a projection that can take one"
            raise FileError(f"{lora.name} does not fit {checkpoint.name}: it is for {name} of {shape}, which {found}")
    if not pairs:
        raise FileError(f"{lora.name} does not fit {checkpoint.name}: it changes none of the text model's weights")
    return LoRA(lora.name, reordered_pairs(pairs, table.orders_for(config) if table else None, back=True))


def _parts(layers: Mapping[str, nn.Linear], pairs: Mapping[str, Pair]) -> list[Part]:
    """What `nn.LoRA.frozen` takes for one layer, or for a gate and an up projection, whose outputs then alternate."""
    rows_of: dict[str, list[int]] = {}
    outputs_of: dict[str, list[int]] = {}
    for turn, (layer_name, layer) in enumerate(layers.items()):
        for rows, outputs in projections_of(layer_name, layer):
            if rows.name in pairs:
                rows_of.setdefault(rows.name, []).extend(range(rows.first, rows.first + rows.count))
                step = len(layers)
                outputs_of.setdefault(rows.name, []).extend(
                    range(step * outputs.start + turn, step * outputs.stop, step)
                )
    return [
        (pairs[name].a, pairs[name].b[rows] * pairs[name].scale, np.array(outputs_of[name]))
        for name, rows in rows_of.items()
    ]


def _gated_layers(decoder: Decoder) -> Sequence[str]:
    """The names of the projections whose LoRA goes around their FFN, so that the fused kernel still serves."""
    ffns = [name for name, module in decoder.named_modules() if isinstance(module, nn.FFN)]
    return [f"{name}.{projection}" for name in ffns for projection in ("gate_proj", "up_proj")]


def _wrapped(
    decoder: Decoder, loras: Sequence[LoRA | None], wrap: Callable[[nn.Linear | nn.FFN, list[list[Part]]], nn.LoRA]
) -> Decoder:
    """Give the base, where `wrap` has each layer that any of the LoRAs changes, with the parts of each LoRA."""
    base = without_lora(decoder)
    all_pairs = [reordered_pairs(lora.pairs, decoder.stored_orders) if lora else {} for lora in loras]
    gated = set(_gated_layers(base))

    def change(name: str, module: Any) -> Any:
        if isinstance(module, nn.FFN):
            layers = {f"{name}.gate_proj": module.gate_proj, f"{name}.up_proj": module.up_proj}
        elif isinstance(module, nn.Linear) and name not in gated:
            layers = {name: module}
        else:
            return module
        slots = [_parts(layers, pairs) for pairs in all_pairs]
        return wrap(module, slots) if any(slots) else module

    return rebuilt(base, change, _SHARED)


def with_lora(decoder: Decoder, lora: LoRA | None) -> Decoder:
    """`lora` is one that `fitted` gave. It takes the place of any that the decoder has."""
    if lora is None:
        return decoder
    return _wrapped(decoder, [lora], lambda layer, slots: nn.LoRA.frozen(layer, slots[0]))


class MixedDecoder(NamedTuple):
    """A decoder in which each token has the LoRA of its own request."""

    decoder: Decoder
    slots: Mapping[str | None, int]
    """The slot of each name. A request that names no LoRA has the first."""

    @property
    def changes_head(self) -> bool:
        return any(modules_of(self.decoder.lm_head, nn.LoRA))


def mixed_decoder(decoder: Decoder, unnamed: LoRA | None, named: Mapping[str, LoRA]) -> MixedDecoder | None:
    """The LoRAs are ones that `fitted` gave. With no named one, no step is mixed."""
    if not named:
        return None
    slots = {name: slot for slot, name in enumerate([None, *named])}
    return MixedDecoder(_wrapped(decoder, [unnamed, *named.values()], nn.LoRA.banked), slots)
