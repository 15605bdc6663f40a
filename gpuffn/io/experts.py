"""Every way of storing experts, as one: under a layer's `mlp.experts`, a `router`, and `gate_proj`, `up_proj` and
`down_proj`, whose weights are [experts, out, in] and whose biases are [experts, out]."""

import functools
import re
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from gpuffn.checks import Array
from gpuffn.errors import FileError
from gpuffn.io.checkpoint import StoredTensor, concatenated

_SPELLINGS = {
    r"(mlp|block_sparse_moe)\.(gate|router|router\.layer)\.(weight|bias)": r"router.\3",
    r"router\.proj\.weight": "router.weight",
    r"router\.scale": "router.scale",
    r"router\.per_expert_scale": "down_proj.scale",
    r"block_sparse_moe\.input_linear\.weight": "gate_up_proj.weight",
    r"block_sparse_moe\.output_linear\.weight": "down_proj.weight",
    r"block_sparse_moe\.experts\.([0-9]+)\.w1\.weight": r"gate_proj.\1.weight",
    r"block_sparse_moe\.experts\.([0-9]+)\.w3\.weight": r"up_proj.\1.weight",
    r"block_sparse_moe\.experts\.([0-9]+)\.w2\.weight": r"down_proj.\1.weight",
    r"(mlp\.)?experts\.([0-9]+)\.(\w+_proj)\.weight": r"\3.\2.weight",
    r"mlp\.(\w+_proj)\.([0-9]+)\.weight": r"\1.\2.weight",  # the first GGUFs of Mixtral
    r"(mlp\.|block_sparse_moe\.)?experts\.(gate_up_proj|down_proj)": r"\2.weight",
    r"mlp\.experts\.(gate_up_proj|down_proj)_(bias|blocks|scales)": r"\1.\2",
}
_ONE_EXPERT = re.compile(r"(.*\.experts\.\w+)\.([0-9]{1,6})\.weight")
_ITEM_BYTES = {"f32": 4, "f16": 2, "bf16": 2}


def _renamed(name: str) -> str:
    if layer := re.fullmatch(r"(layers\.[0-9]+\.)(.*)", name):
        for pattern, usual in _SPELLINGS.items():
            if match := re.fullmatch(pattern, layer[2]):
                return f"{layer[1]}mlp.experts.{match.expand(usual)}"
    return name


def _stacked(origin: str, experts: Mapping[int, StoredTensor]) -> StoredTensor:
    first = next(iter(experts.values()))
    if set(experts) != set(range(len(experts))) or any(
        (each.shape, each.dtype) != (first.shape, first.dtype) for each in experts.values()
    ):
        raise FileError(f"{origin}: the experts beside {first.name} are not all there, or differ in shape or dtype")
    whole = concatenated([experts[index] for index in range(len(experts))])
    return replace(whole, name=f"the stack of {first.name}", shape=(len(experts), *first.shape))


def _mxfp4(origin: str, blocks: StoredTensor, scales: StoredTensor | None) -> StoredTensor:
    """gpt-oss keeps the exponents apart, and two neighbours in a byte. ggml has weights i and i + 16 in one."""
    if not scales or (blocks.dtype, scales.dtype, blocks.shape, len(scales.shape)) != (
        "u8",
        "u8",
        (*scales.shape, 16),
        3,
    ):
        raise FileError(f"{origin}: {blocks.name} and its scales are not MXFP4 of [experts, out, in]")
    runs = scales.shape[-1]

    def read(start: int, stop: int) -> Array:
        pairs = blocks.read(start * runs, stop * runs).reshape(-1, 16)
        quants = np.stack([pairs & 15, pairs >> 4], -1).reshape(-1, 32)
        return np.hstack([scales.read(start, stop)[:, None], quants[:, :16] | quants[:, 16:] << 4]).reshape(-1)

    return StoredTensor(blocks.name, (*scales.shape[:2], 32 * runs), "mxfp4", read)


def _transposed_expert(stack: StoredTensor, index: int) -> Array:
    _, rows, columns = stack.shape
    values = stack.read(index * rows, (index + 1) * rows).view(f"u{_ITEM_BYTES[stack.dtype]}")
    return np.ascontiguousarray(values.reshape(rows, columns).T)


def _transposed(stack: StoredTensor, expert: Callable[[StoredTensor, int], Array]) -> StoredTensor:
    count, columns, rows = stack.shape

    def one(index: int) -> StoredTensor:
        return replace(
            stack,
            shape=(rows, columns),
            read=lambda start, stop: expert(stack, index)[start:stop].view(np.uint8).ravel(),
        )

    return replace(concatenated([one(index) for index in range(count)]), shape=(count, rows, columns))


def _half(both: StoredTensor, which: int, alternates: bool) -> StoredTensor:
    """The gate projection, or the up one, out of a tensor of both."""
    count, width = both.shape[0], both.shape[1] // 2
    shape = count, width, *both.shape[2:]
    if not alternates:
        return replace(
            concatenated([both.rows((2 * each + which) * width, width) for each in range(count)]), shape=shape
        )
    spread = 2 if len(shape) == 3 else 1  # a bias alternates within its rows

    def read(start: int, stop: int) -> Array:
        pairs = both.read(spread * start, spread * stop).reshape((stop - start) * (1 if spread == 2 else width), 2, -1)
        return pairs[:, which].ravel()

    return replace(both, shape=shape, read=read)


def with_stacked_experts(origin: str, stored: Mapping[str, StoredTensor], as_gpt_oss: bool) -> dict[str, StoredTensor]:
    """`as_gpt_oss` has floats as [experts, in, out], and the rows of the gate and up projections alternating."""
    tensors, singles = dict[str, StoredTensor](), dict[str, dict[int, StoredTensor]]()
    for name, tensor in stored.items():
        if match := _ONE_EXPERT.fullmatch(usual := _renamed(name)):
            singles.setdefault(f"{match[1]}.weight", {})[int(match[2])] = tensor
        else:
            tensors[usual] = tensor
    tensors |= {name: _stacked(origin, experts) for name, experts in singles.items()}
    expert = functools.lru_cache(maxsize=2)(_transposed_expert)
    for name, tensor in list(tensors.items()) if as_gpt_oss else ():
        if name.endswith("_proj.blocks"):
            stem = name.removesuffix("blocks")
            tensors[f"{stem}weight"] = _mxfp4(origin, tensors.pop(name), tensors.pop(f"{stem}scales", None))
        elif len(tensor.shape) == 3 and all(tensor.shape) and tensor.dtype in _ITEM_BYTES:
            tensors[name] = _transposed(tensor, expert)
    for name, both in list(tensors.items()):
        if ".experts.gate_up_proj." in name and len(both.shape) > 1 and both.shape[1] % 2 == 0 and all(both.shape):
            del tensors[name]
            for which, kind in enumerate(["gate", "up"]):
                tensors[name.replace("gate_up", kind)] = _half(both, which, as_gpt_oss)
    return tensors
