"""PyTorch's own ways of writing an op in simpler ones. They serve for every op that has no lowering."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, get_decompositions

from gpuffn.torch.lowering import lowering_of

aten = torch.ops.aten
# These are beyond the usual set. Each comes to ops that have lowerings.
_MORE = [
    aten._native_batch_norm_legit_functional,
    aten.elu,
    aten.grid_sampler_2d,
    aten.hardtanh,
    aten.leaky_relu,
    aten.linalg_vector_norm,
    aten.native_batch_norm,
    aten.reflection_pad1d,
    aten.reflection_pad2d,
    aten.replication_pad1d,
    aten.replication_pad2d,
]


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    table = {**core_aten_decompositions(), **get_decompositions(_MORE)}
    return {op: decomposition for op, decomposition in table.items() if lowering_of(op) is None}
