"""Attention over tensors and its gradients, with no matrix of scores. attention.py has the one over a model's cache."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from gpuffn.kernels.batches import BATCH_AXES, batches, view_arguments, view_params
from gpuffn.kernels.flash_schedules import FlashSchedule, flash_schedule, key_splits
from gpuffn.kernels.operands import chunks, groups, row_chunks, row_span
from gpuffn.runtime.bindings import Read, Write
from gpuffn.runtime.elementwise import record_elementwise
from gpuffn.runtime.kernel import Kernel, builtin
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.strides import boxes, within
from gpuffn.runtime.tensor import Tensor
from gpuffn.runtime.tracing import traced

_AXES = (*BATCH_AXES, "rows", "columns")
_NO_MASK: dict[str, Any] = {f"mask_{field}": 0 for field in ("first", *_AXES)}


def _kernel(shader: str, own: Mapping[str, Read], *own_params: str) -> Kernel:
    vectors = Read("float", quads=True)
    bindings = {"q": vectors, "k": vectors, "v": vectors, "mask": Read("float", optional=True), **own}
    params = view_params(list(bindings), _AXES)
    params |= dict.fromkeys(["key_quads", "value_quads", "resume", "first_row", "first_column", *own_params], "u32")
    params |= {"lowest": "i32", "highest": "i32", "scale": "f32"}
    bindings["spans"] = Read("u32", optional=True)
    return builtin(f"tensor/{shader}.wgsl", bindings, params, checked=shader != "flash_tiled")


_FORWARD = {"statistics": Write(), "result": Write(quads=True)}
_BACKWARD = {"grad_output": Read(quads=True), "statistics": Read(), "result": Write(quads=True)}
KERNELS = {
    "output": _kernel("flash_attention", _FORWARD, "lanes"),
    **dict.fromkeys(["grad_queries", "grad_keys"], _kernel("flash_attention", _BACKWARD, "lanes")),
    "grad_mask": _kernel("flash_attention", _BACKWARD | {"result": Write()}, "lanes"),
}
TILED_KERNELS = {
    "output": _kernel("flash_tiled", _FORWARD, "splits"),
    **dict.fromkeys(["grad_queries", "grad_keys"], _kernel("flash_tiled", _BACKWARD)),
}
MERGE = builtin(
    "tensor/flash_merge.wgsl",
    {"shares": Read(quads=True), "share_statistics": Read(), **_FORWARD},
    dict.fromkeys(["rows", "splits", "value_quads"], "u32"),
    checked=False,
)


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


def _schedule(kind: str, inputs: Attention) -> FlashSchedule:
    return flash_schedule(inputs.q.device, kind, max(inputs.k.shape[-1], inputs.v.shape[-1]))


def _with_heads_as_queries(inputs: Attention) -> Attention:
    """Where heads have one query each and share their keys, they become rows of one tile, which reads those once."""
    q, k, v, mask, scale, (lowest, highest), _ = inputs
    first = max(0, lowest)
    keys = min(k.shape[-2], highest + 1) - first
    if q.ndim < 3 or q.shape[-2] > 1 or k.strides[-3] or v.strides[-3] or keys < 1:
        return inputs
    *batch, heads, _, _ = q.shape

    def by_head(x: Tensor, size: int, offset: int = 0) -> Tensor:
        return x.restrided((*batch, heads, size), (*x.strides[:-2], x.strides[-1]), offset)

    def seen(x: Tensor) -> Tensor:
        return x.restrided((*batch, keys, x.shape[-1]), (*x.strides[:-3], *x.strides[-2:]), first * x.strides[-2])

    own_mask = None if mask is None else by_head(mask, keys, first * mask.strides[-1])
    return Attention(by_head(q, q.shape[-1]), seen(k), seen(v), own_mask, scale, (-heads, keys))


@traced
def record_attention(recorder: CommandRecorder, inputs: Attention) -> tuple[Tensor, Tensor]:
    """The output in f32, and each query's largest score and its sum of exponentials below that.

    The two stand for the log-sum-exp, which as one f32 would lose the sum under a mask of −1e9.
    """
    rows, size = inputs.q.shape[:-1], inputs.v.shape[-1]
    output = recorder.empty((*rows, size))
    statistics = recorder.empty((*rows, 2))
    schedule = _schedule("output", inputs)
    splits = 1
    if schedule.is_tiled and inputs.spans is None:
        inputs = _with_heads_as_queries(inputs)
        rows = inputs.q.shape[:-1]
        seen = min(inputs.k.shape[-2], inputs.band[1] - inputs.band[0] + rows[-1])
        splits = key_splits(recorder.device, schedule, rows, seen)
    shares = output.span(0, *rows, size) if splits == 1 else recorder.empty((*rows, splits * size))
    share_statistics = statistics.span(0, *rows, 2) if splits == 1 else recorder.empty((*rows, splits * 2))
    own = {"statistics": _by_query(share_statistics), "result": _by_query(shares)}
    _record(recorder, "output", inputs, own, schedule._replace(splits=splits))
    for first, count in row_chunks(recorder.device, math.prod(rows), splits * size) if splits > 1 else ():
        MERGE.record(
            recorder,
            groups(count * size // 4, 64),
            label="attention_merge",
            shares=row_span(shares, first, count, splits * size),
            share_statistics=row_span(share_statistics, first, count, splits * 2),
            result=row_span(output, first, count, size),
            statistics=row_span(statistics, first, count, 2),
            rows=count,
            splits=splits,
            value_quads=size // 4,
        )
    return output, statistics


@traced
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
    _record(recorder, kind, inputs, own, _schedule(kind, inputs))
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


def _record(
    recorder: CommandRecorder, kind: str, inputs: Attention, own: Mapping[str, _Walk], schedule: FlashSchedule
) -> None:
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
    kernel = (TILED_KERNELS if schedule.is_tiled else KERNELS)[kind]
    geometry: dict[str, Any] = {name: getattr(schedule, name) for name in ("lanes", "splits") if name in kernel.params}
    template = {"lanes": schedule.lanes, "blocks": schedule.blocks} if schedule.is_tiled else {}
    pair_cost = schedule.product_cost * (2 if kind == "output" else 4)
    pair_cost *= groups(8, shape[-3])  # under 8 rows, reading the columns is what takes the time
    for batch in batches(views, 3):
        whole = [(0, size) for size in batch["q"].shape]
        for stretch in chunks(shape[-2], schedule.stretch):
            most = 2 * (recorder.device.work_budget // pair_cost)
            for box in boxes(list(batch.values()), most, (*whole[:4], stretch, whole[5])):
                (first_row, rows), (first_column, columns) = box[3:5]
                low, high = (min(max(each + first_row - first_column, -rows), columns) for each in (lowest, highest))
                if first_column and (low == columns or high == -rows):
                    continue
                count = math.prod(size for _, size in box[:3])
                kernel.record(
                    recorder,
                    count * groups(rows, schedule.rows) * schedule.splits,
                    label="attention" if kind == "output" else f"attention_{kind}",
                    template={"kind": kind, **template},
                    cost=pair_cost * count * rows * columns,
                    key_quads=k.shape[-1] // 4,
                    value_quads=v.shape[-1] // 4,
                    resume=int(first_column > 0),
                    spans=spans,
                    first_row=first_row,
                    first_column=first_column,
                    lowest=low,
                    highest=high,
                    scale=scale,
                    **geometry,
                    **_NO_MASK | view_arguments({name: within(view, box) for name, view in batch.items()}, _AXES),
                )
