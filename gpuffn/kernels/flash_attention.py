"""Attention over tensors and its gradients, with no matrix of scores. attention.py has the one over a model's cache."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from gpuffn.kernels.batches import BATCH_AXES, batches, view_arguments, view_params
from gpuffn.kernels.operands import chunks, groups, power_of_two
from gpuffn.runtime.bindings import Read, Write
from gpuffn.runtime.elementwise import record_elementwise
from gpuffn.runtime.kernel import Kernel, builtin
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.strides import boxes, within
from gpuffn.runtime.tensor import Tensor

_WORKGROUP_SIZE = 128
MAX_HEAD_SIZE = 4 * _WORKGROUP_SIZE
_STRETCH = 1 << 12  # columns in one dispatch: at most 3 loop iterations each, well under the drivers' cap
_AXES = (*BATCH_AXES, "rows", "columns")
_NO_MASK: dict[str, Any] = {f"mask_{field}": 0 for field in ("first", *_AXES)}


def _kernel(**own: Read) -> Kernel:
    vectors = Read("float", quads=True)
    bindings = {"q": vectors, "k": vectors, "v": vectors, "mask": Read("float", optional=True), **own}
    params = view_params(list(bindings), _AXES) | dict.fromkeys(["key_quads", "value_quads", "lanes", "resume"], "u32")
    params |= {"first_row": "u32", "first_column": "u32", "lowest": "i32", "highest": "i32", "scale": "f32"}
    return builtin("tensor/flash_attention.wgsl", bindings | {"spans": Read("u32", optional=True)}, params)


_BACKWARD = _kernel(grad_output=Read(quads=True), statistics=Read(), result=Write(quads=True))
KERNELS = {
    "output": _kernel(statistics=Write(), result=Write(quads=True)),
    "grad_queries": _BACKWARD,
    "grad_keys": _BACKWARD,
    "grad_mask": _kernel(grad_output=Read(quads=True), statistics=Read(), result=Write()),
}


class Attention(NamedTuple):
    """Operands with the same leading axes, none of them empty. q, k and v are as `in_quads` gives them."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None
    scale: float
    band: tuple[int, int]
    """The least and the most by which a key's index may exceed its query's."""
    spans: Tensor | None = None
    """u32 [tokens, 2], for sequences that lie one after another: where each token's own starts and ends."""


def in_quads(recorder: CommandRecorder, x: Tensor) -> Tensor:
    """`x` itself if its rows are whole aligned quads, and otherwise a copy that is padded with zeros."""
    size = x.shape[-1]
    steps = [stride for count, stride in zip(x.shape[:-1], x.strides, strict=False) if count > 1]
    if x.strides[-1] == 1 and not any(each % 4 for each in (size, x.start, *steps)):
        return x
    padded = recorder.empty((*x.shape[:-1], 4 * groups(size, 4)), x.dtype)
    if size % 4:
        record_elementwise(recorder, "fill", "a", [0.0], padded)
    recorder.move(x, padded.restrided(x.shape, padded.strides))
    return padded


def record_attention(recorder: CommandRecorder, inputs: Attention) -> tuple[Tensor, Tensor]:
    """The output in f32, and each query's largest score and its sum of exponentials below that.

    The two stand for the log-sum-exp, which as one f32 would lose the sum under a mask of −1e9.
    """
    rows = inputs.q.shape[:-1]
    output, statistics = recorder.empty((*rows, inputs.v.shape[-1])), recorder.empty((*rows, 2))
    _record(recorder, "output", inputs, {"statistics": _by_query(statistics), "result": _by_query(output)})
    return output, statistics


def record_attention_backward(
    recorder: CommandRecorder, kind: str, inputs: Attention, grad_output: Tensor, statistics: Tensor
) -> Tensor:
    """`kind` is "grad_queries", "grad_mask", or "grad_keys", whose rows have k's gradient and then v's.

    `statistics` has a third value for each query: the dot product of its output and that one's gradient.
    """
    q, k, v = inputs.q, inputs.k, inputs.v
    if kind == "grad_queries":
        view = _by_query(result := recorder.empty(q.shape))
    elif kind == "grad_keys":
        view = _by_key(result := recorder.empty((*k.shape[:-1], k.shape[-1] + v.shape[-1])))
    else:  # the kernel skips what is outside the band
        result = record_elementwise(recorder, "fill", "a", [0.0], recorder.empty((*q.shape[:-1], k.shape[-2])))
        view = _by_pair(result)
    own = {"grad_output": _by_query(grad_output), "statistics": _by_query(statistics), "result": view}
    _record(recorder, kind, inputs, own)
    return result


class _Walk(NamedTuple):
    """How to step through a tensor: by query, by key, and from the start of a vector to its end."""

    tensor: Tensor
    query: int
    key: int
    reach: int


def _by_query(x: Tensor) -> _Walk:
    return _Walk(x, x.strides[-2], 0, x.shape[-1] - 1)


def _by_key(x: Tensor) -> _Walk:
    return _Walk(x, 0, x.strides[-2], x.shape[-1] - 1)


def _by_pair(x: Tensor) -> _Walk:
    return _Walk(x, x.strides[-2], x.strides[-1], 0)


def _record(recorder: CommandRecorder, kind: str, inputs: Attention, own: Mapping[str, _Walk]) -> None:
    q, k, v, mask, scale, (lowest, highest), spans = inputs
    walks = {"q": _by_query(q), "k": _by_key(k), "v": _by_key(v), **own}
    if mask is not None:
        walks["mask"] = _by_pair(mask)
    order = 1
    if kind == "grad_keys":  # its rows are the keys
        order, lowest, highest = -1, -highest, -lowest
    # The last axis has a vector's two ends, so that `boxes` keeps all of it within the binding.
    shape = (*q.shape[:-2], *(q.shape[-2], k.shape[-2])[::order], 2)
    views = {
        name: x.restrided(shape, (*x.strides[:-2], *(query, key)[::order], reach))
        for name, (x, query, key, reach) in walks.items()
    }
    key_quads, value_quads = k.shape[-1] // 4, v.shape[-1] // 4
    lanes = max(4, power_of_two(max(key_quads, value_quads)))
    pair_cost = 16 * lanes * (2 if kind == "output" else 4)  # each product runs at about a quarter of the peak rate
    pair_cost *= groups(8, shape[-3])  # under 8 rows, reading the columns is what takes the time
    for batch in batches(views, 3):
        whole = [(0, size) for size in batch["q"].shape]
        for stretch in chunks(shape[-2], _STRETCH):
            most = 2 * (recorder.device.work_budget // pair_cost)
            for box in boxes(list(batch.values()), most, (*whole[:4], stretch, whole[5])):
                (first_row, rows), (first_column, columns) = box[3:5]
                low, high = (min(max(each + first_row - first_column, -rows), columns) for each in (lowest, highest))
                if first_column and (low == columns or high == -rows):
                    continue
                count = math.prod(size for _, size in box[:3])
                KERNELS[kind].record(
                    recorder,
                    count * groups(rows, 4 * _WORKGROUP_SIZE // lanes),
                    label="attention" if kind == "output" else f"attention_{kind}",
                    template={"kind": kind},
                    cost=pair_cost * count * rows * columns,
                    key_quads=key_quads,
                    value_quads=value_quads,
                    lanes=lanes,
                    resume=int(first_column > 0),
                    spans=spans,
                    first_row=first_row,
                    first_column=first_column,
                    lowest=low,
                    highest=high,
                    scale=scale,
                    **_NO_MASK | view_arguments({name: within(view, box) for name, view in batch.items()}, _AXES),
                )
