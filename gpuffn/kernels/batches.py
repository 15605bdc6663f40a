"""Any number of leading axes, with any strides, for kernels that walk three; see shaders/lib/batches.wgsl."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from gpuffn.runtime.strides import collapsed, covering
from gpuffn.runtime.tensor import Tensor

BATCH_AXES = ("batch0", "batch1", "batch2")


def batches(views: Mapping[str, Tensor], inner: int) -> Iterator[dict[str, Tensor]]:
    """Parts of views of one shape, each with three axes before the last `inner`. Usually there is only one."""
    leading = collapsed([view.restrided(view.shape[:-inner], view.strides[:-inner]) for view in views.values()])
    shape = (1, 1, *leading[0].shape)
    for index in itertools.product(*map(range, shape[:-3])):
        part = {}
        for (name, view), lead in zip(views.items(), leading, strict=True):
            strides = (0, 0, *lead.strides)
            offset = sum(at * stride for at, stride in zip(index, strides, strict=False))
            part[name] = view.restrided(shape[-3:] + view.shape[-inner:], strides[-3:] + view.strides[-inner:], offset)
        yield part


def view_params(names: Sequence[str], axes: Sequence[str]) -> dict[str, str]:
    """The size of each axis, and each view's first element and strides."""
    return dict.fromkeys([*axes, *(f"{name}_{field}" for name in names for field in ("first", *axes))], "u32")


def view_arguments(views: Mapping[str, Tensor], axes: Sequence[str]) -> dict[str, Any]:
    """The bindings, and the values of `view_params`. `axes` names the first axes."""
    arguments: dict[str, Any] = dict(zip(axes, next(iter(views.values())).shape, strict=False))
    for name, view in views.items():
        arguments[name], arguments[f"{name}_first"] = covering(view)
        arguments |= {f"{name}_{axis}": stride % 2**32 for axis, stride in zip(axes, view.strides, strict=False)}
    return arguments
