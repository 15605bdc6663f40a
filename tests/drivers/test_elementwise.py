"""The elementwise functions with the most code are held to the bounds, four values an invocation."""

import pytest

import gpuffn as gf
from tests.drivers.test_models import assert_within_bounds
from tests.support.traversals import run_every_traversal

pytestmark = pytest.mark.drivers


def test_the_longest_functions(device, compiled):
    before = len(compiled)
    x = gf.ones(8, device=device)
    gf.value_and_grad(lambda: (gf.tan(x) ** gf.asinh(x) % gf.atan2(x, x)).sum(), [x])
    assert_within_bounds(compiled[before:], "runtime/elementwise")


def test_every_traversal(device, compiled):
    before = len(compiled)
    run_every_traversal(device)
    assert_within_bounds(compiled[before:], "runtime/elementwise")
