"""Comparing a compiled PyTorch function with itself."""

import torch
from torch.utils._pytree import tree_leaves

from tests.support import assert_close


def assert_same(found, expected, tolerance=1e-4):
    found, expected = ([each for each in tree_leaves(tree) if torch.is_tensor(each)] for tree in (found, expected))
    assert expected
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        is_exact = ~theirs.isfinite() if theirs.is_floating_point() else torch.ones_like(theirs, dtype=torch.bool)
        torch.testing.assert_close(ours[is_exact], theirs[is_exact], rtol=0, atol=0, equal_nan=True)
        if not is_exact.all():
            assert_close(ours[~is_exact].detach().double(), theirs[~is_exact].detach().double(), tolerance)


def assert_compiles(function, *inputs, tolerance=1e-4, **options):
    with torch.no_grad():
        expected = function(*inputs)
        assert_same(torch.compile(function, backend="gpuffn", fullgraph=True, **options)(*inputs), expected, tolerance)
