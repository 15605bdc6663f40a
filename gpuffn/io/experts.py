"""The usual ways of storing experts, as the one that `nn.Experts` holds.

That is a `router`, and `gate_proj`, `up_proj` and `down_proj`, whose weights are [experts, out, in] and whose biases are
[experts, out].
"""

import re
from collections.abc import Mapping
from dataclasses import replace

from gpuffn.checks import Array
from gpuffn.errors import ArgumentError
from gpuffn.io.tensors import StoredTensor, Tensors, concatenated, renamed

_SPELLINGS = {
    r"\.mlp\.(gate|router)\.(weight|bias)$": r".mlp.experts.router.\2",
    r"\.experts\.([0-9]+)\.(\w+_proj)\.weight$": r".experts.\2.\1.weight",
    r"\.experts\.(gate_up_proj|down_proj)$": r".experts.\1.weight",
}
_ONE_EXPERT = re.compile(r"(.*\.experts\.\w+)\.([0-9]{1,6})\.weight")


def _stacked(experts: Mapping[int, StoredTensor]) -> StoredTensor:
    first = next(iter(experts.values()))
    are_alike = all((each.shape, each.dtype) == (first.shape, first.dtype) for each in experts.values())
    if set(experts) != set(range(len(experts))) or not are_alike:
        raise ArgumentError(f"the experts beside {first.name} are not all there, or differ in shape or dtype")
    whole = concatenated([experts[index] for index in range(len(experts))])
    return replace(whole, name=f"the stack of {first.name}", shape=(len(experts), *first.shape))


def _half(both: StoredTensor, index: int) -> StoredTensor:
    """The gate projection or the up one, out of a tensor in which each expert has first the one and then the other."""
    count, rows, *columns = both.shape
    width = rows // 2
    halves = [both.rows(expert * rows + index * width, width) for expert in range(count)]
    return replace(concatenated(halves), shape=(count, width, *columns))


def _every_other(both: StoredTensor, index: int) -> StoredTensor:
    """The gate projection or the up one, out of a tensor in which their outputs alternate."""
    count, rows, *columns = both.shape
    width = rows // 2

    def read_weight(start: int, stop: int) -> Array:
        return both.read(2 * start, 2 * stop).reshape(stop - start, 2, -1)[:, index].ravel()

    def read_bias(start: int, stop: int) -> Array:
        return both.read(start, stop).reshape((stop - start) * width, 2, -1)[:, index].ravel()

    return replace(both, shape=(count, width, *columns), read=read_weight if columns else read_bias)


def stacked_experts(stored: Mapping[str, StoredTensor], outputs_alternate: bool = False) -> Tensors:
    """Join the tensors of single experts, and part those that hold both the gate and the up projection."""
    tensors: Tensors = {}
    singles: dict[str, dict[int, StoredTensor]] = {}
    for name, tensor in renamed(stored, _SPELLINGS).items():
        if match := _ONE_EXPERT.fullmatch(name):
            singles.setdefault(f"{match[1]}.weight", {})[int(match[2])] = tensor
        else:
            tensors[name] = tensor
    tensors |= {name: _stacked(experts) for name, experts in singles.items()}
    part = _every_other if outputs_alternate else _half
    for name, both in list(tensors.items()):
        if ".experts.gate_up_proj." in name and len(both.shape) > 1 and both.shape[1] % 2 == 0 and all(both.shape):
            del tensors[name]
            tensors[name.replace("gate_up", "gate")] = part(both, 0)
            tensors[name.replace("gate_up", "up")] = part(both, 1)
    return tensors
