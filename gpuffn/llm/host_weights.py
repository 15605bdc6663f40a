"""Which of a model's weights may lie in the host's memory, in the order in which they go there."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from gpuffn import nn
from gpuffn.formats.format import Format
from gpuffn.io.loader import Loader, Placement
from gpuffn.io.matching import HEAD
from gpuffn.kernels.operands import groups
from gpuffn.nn.cache import CacheSpec
from gpuffn.nn.module import dotted
from gpuffn.nn.placeholders import Kind, Placeholder
from gpuffn.runtime.storage import storage_size

_MOST_STAGING_BYTES = 32 << 20  # A piece of this size still fills a GPU.


class Movable(NamedTuple):
    name: str
    buffers: Sequence[int]
    """The bytes of each of its buffers."""
    share: float
    """The part of it that one token reads."""
    staging: int = 0
    """The size of the buffer on the GPU that it needs for a prompt."""


def _staging_bytes(buffers: Sequence[int], units: int, format: Format) -> int:
    """A buffer takes the weight in pieces, each with at least one of its `units`, which are rows or experts."""
    unit_bytes = groups(sum(buffers), units) + format.grid_bytes
    piece_bytes = min(_MOST_STAGING_BYTES, max(buffers) // 2)  # A copy of the whole would save nothing.
    return storage_size(min(max(buffers), max(unit_bytes, piece_bytes)))


def _parent(name: str) -> str:
    return name.rpartition(".")[0]


def _is_attention(module: nn.Module) -> bool:
    """A recurrent layer counts too, since it takes attention's place."""
    return isinstance(module, nn.PagedAttention) or any(isinstance(each, CacheSpec) for each in vars(module).values())


def _packed_weights(loader: Loader[Any]) -> Iterator[tuple[str, str, Any, Placeholder]]:
    """The name of each that is not `exact`, its module's name, that module, and its placeholder."""
    for module_name, module in loader.sized.named_modules():
        for attribute, value in vars(module).items():
            if isinstance(value, Placeholder) and not value.exact:
                yield loader.matching.owner(dotted(module_name, attribute)), module_name, module, value


def movable_weights(loader: Loader[Any], sizes: Mapping[str, Sequence[int]]) -> list[Movable]:
    """Experts, since a token reads few of them, then tables, then the layers' other matrices, and last the head.

    The matrices beside a layer's attention stay on the GPU, and so does all that is outside the layers.
    """
    beside_attention = {_parent(name) for name, module in loader.sized.named_modules() if _is_attention(module)}
    head = loader.matching.owner(HEAD)
    formats = {match.name: match.parts[0].target for match in loader.matching.matches}
    experts: dict[str, Movable] = {}
    tables: dict[str, Movable] = {}
    matrices: dict[str, Movable] = {}
    heads: dict[str, Movable] = {}
    for name, module_name, module, placeholder in _packed_weights(loader):
        if name not in sizes:
            continue
        units = placeholder.shape[0]
        whole = Movable(name, sizes[name], 1.0, _staging_bytes(sizes[name], units, formats[name]))
        if name == head:
            heads[name] = whole
        elif placeholder.kind is Kind.EXPERTS:
            experts[name] = whole._replace(share=module.chosen / units)
        elif placeholder.kind is Kind.TABLE:
            tables[name] = Movable(name, sizes[name], 1 / units)
        elif name.startswith("layers.") and _parent(module_name) not in beside_attention:
            matrices[name] = whole
    return [*experts.values(), *tables.values(), *matrices.values(), *heads.values()]


def placement_of(moved: Sequence[Movable]) -> Placement:
    """A product reads at most a gate and an up projection, so two buffers stage them all."""
    staged = [weight for weight in moved if weight.staging]
    size = max((weight.staging for weight in staged), default=0)
    count = min(2, len(staged))
    return Placement(frozenset(weight.name for weight in moved), (size,) * count)


def bus_bytes(moved: Sequence[Movable]) -> int:
    """What crosses the bus for each token that one sequence decodes."""
    return round(sum(sum(weight.buffers) * weight.share for weight in moved))
