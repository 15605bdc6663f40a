"""Ops of our own, which PyTorch leaves whole as it traces. They exist only in its graphs, and never run on the CPU."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional
from torch.utils._pytree import tree_map_only

_LIBRARY = torch.library.Library("gpuffn", "DEF")
_LIBRARY.define("linear(Tensor input, Tensor weight, Tensor? bias=None) -> Tensor")
_LIBRARY.define(
    "attention(Tensor query, Tensor key, Tensor value, Tensor? attn_mask=None, float dropout_p=0.0, "
    "bool is_causal=False, *, float? scale=None, bool enable_gqa=False) -> Tensor"
)
_LIBRARY.define(
    "recurrent(str kind, Tensor input, Tensor[] state, Tensor[] weights, bool has_biases, int num_layers, "
    "bool bidirectional, bool batch_first) -> Tensor[]"
)
ops = torch.ops.gpuffn


def _recurrent_shapes(
    kind: str,
    input: torch.Tensor,
    state: Sequence[torch.Tensor],
    weights: Sequence[torch.Tensor],
    has_biases: bool,
    num_layers: int,
    bidirectional: bool,
    batch_first: bool,
) -> list[torch.Tensor]:
    """PyTorch's own function would unroll the time steps, and so fix their number."""
    width = state[0].shape[-1] * (2 if bidirectional else 1)
    return [input.new_empty(*input.shape[:-1], width), *map(torch.empty_like, state)]


def _autocast(op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Under `torch.autocast`, a result has the dtype that the op of PyTorch would give it."""
    dtype = torch.get_autocast_dtype("cpu")
    args = tree_map_only(torch.Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, args)
    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)):
        return op(*args, **kwargs)


for _name in ("linear", "attention"):
    _LIBRARY.impl(_name, functools.partial(_autocast, getattr(ops, _name).default), "AutocastCPU")

# These give only the shapes and strides of the results.
torch.library.register_fake("gpuffn::linear", functional.linear, lib=_LIBRARY)
torch.library.register_fake("gpuffn::attention", functional.scaled_dot_product_attention, lib=_LIBRARY)
torch.library.register_fake("gpuffn::recurrent", _recurrent_shapes, lib=_LIBRARY)
