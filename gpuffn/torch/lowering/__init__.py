"""The table from ATen's ops to ours. Each file here adds the rows of one kind."""

from typing import Any

import torch

from gpuffn.torch.lowering import creation, elementwise, indexing, layers, reductions, shapes, spatial  # noqa: F401
from gpuffn.torch.lowering.table import TABLE, Lowering


def lowering_of(target: Any) -> Lowering | None:
    """The row of one overload, or else of all the overloads of its op."""
    found = TABLE.get(target) or TABLE.get(getattr(target, "overloadpacket", None))
    if found or isinstance(target, torch._ops.OperatorBase):
        return found
    # What is left is Python's own arithmetic on sizes, and taking one of an op's results.
    return Lowering(lambda call, *operands: target(*operands))
