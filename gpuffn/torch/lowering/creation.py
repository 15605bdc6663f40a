"""Ops that make a tensor from sizes and numbers."""

from collections.abc import Sequence

import torch

import gpuffn as gf
from gpuffn.torch.dtypes import host_values
from gpuffn.torch.lowering.table import Call, aten, lowers, prims

_NUMBER_TYPES = {"f32": float, "i32": int, "bool": bool}


@lowers(aten.full)
def full(call: Call, size: Sequence[int], value: float) -> gf.Tensor:
    """It is a view of one value, which costs no memory."""
    number = torch.tensor(_NUMBER_TYPES[call.dtype](value))
    one = gf.tensor(host_values(number), call.dtype, device=call.device)
    return gf.broadcast_to(one, tuple(size))


@lowers(aten.full_like, aten.fill.Scalar)
def full_like(call: Call, x: gf.Tensor, value: float) -> gf.Tensor:
    return full(call, x.shape, value)


@lowers(aten.scalar_tensor)
def scalar_tensor(call: Call, value: float) -> gf.Tensor:
    return full(call, (), value)


@lowers(aten.empty, aten.empty_strided, aten.empty_permuted)
def empty(call: Call, size: Sequence[int], *layout: object) -> gf.Tensor:
    return full(call, size, 0)


@lowers(aten.arange)
def arange(call: Call, *bounds: float) -> gf.Tensor:
    return gf.arange(*bounds, device=call.device)  # type: ignore[arg-type]


@lowers(prims.iota)
def iota(call: Call, length: int, *, start: int, step: int, requires_grad: bool) -> gf.Tensor:
    return gf.arange(start, start + length * step, step, device=call.device)
