"""Launching a kernel over flat tensors of one size. It gives an invocation to each element, or to each few."""

from collections.abc import Mapping
from typing import Any

from gpuffn.kernels.operands import groups, row_chunks
from gpuffn.runtime.kernel import Kernel
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import Tensor

WORKGROUP_SIZE = 256


def record_flat(
    recorder: CommandRecorder, kernel: Kernel, tensors: Mapping[str, Tensor | None], each: int = 1, **arguments: Any
) -> None:
    """`tensors` are of one size, and are split where they must be. The kernel has `count`, and may have `first`."""
    size = next(tensor.size for tensor in tensors.values() if tensor is not None)
    for first, count in row_chunks(recorder.device, size):
        spans: dict[str, Any] = {
            name: None if tensor is None else tensor.span(first, count) for name, tensor in tensors.items()
        }
        spans |= {"first": first} if "first" in kernel.params else {}
        kernel.record(recorder, groups(count, each * WORKGROUP_SIZE), count=count, **spans, **arguments)
