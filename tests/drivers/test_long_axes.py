"""Reductions, scans and sorts."""

import pytest

import gpuffn as gf
from tests.drivers import llama_8b
from tests.drivers.compiler import compiled_for
from tests.support.long_axes import record_long_axes

pytestmark = pytest.mark.drivers


def test_they_fit_in_registers(device, compiled):
    with gf.CommandRecorder(device) as recorder:
        record_long_axes(device)
        found = list(llama_8b.dispatches(recorder))
    labels = {"digits", "sort", "merge", "select", "moments", "layer_norm_backward", "cross_entropy_backward"}
    assert {each.label for each in found} >= labels
    assert not [(each.label, fault) for each in found for fault in compiled_for(each, compiled).report.faults]
