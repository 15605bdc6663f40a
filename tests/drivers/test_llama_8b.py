"""The products of a real model's size. `python -m tests.drivers.table` prints the same figures."""

import pytest

from tests.drivers import llama_8b
from tests.drivers.compiler import compiled_for

pytestmark = [pytest.mark.drivers, pytest.mark.parametrize("name", llama_8b.QUANTIZED)]

INSTRUCTIONS_A_WEIGHT = {"q4_k": 4.0, "q6_k": 4.6}


def own_dispatches(recorder, name):
    """Without the small helpers, such as the norm's statistics."""
    own = [command for command in llama_8b.dispatches(recorder) if command.label == name]
    assert own
    return own


def own_report(device, compiled, name, batch, **options):
    return compiled_for(own_dispatches(llama_8b.record(device, name, batch, **options), name)[0], compiled).report


def assert_fits(recorder, compiled):
    reports = [(command.label, compiled_for(command, compiled).report) for command in llama_8b.dispatches(recorder)]
    recorder.submit()
    recorder.device.synchronize()
    assert reports
    faults = {f"{label}: {fault}" for label, report in reports for fault in report.faults}
    assert not faults


@pytest.mark.parametrize("batch", [1, 2, 4, 8, 64, 512])
def test_it_fits_in_registers(name, batch, device, compiled):
    assert_fits(llama_8b.record(device, name, batch), compiled)


@pytest.mark.parametrize("batch", [64, 512])
def test_fast_precision_fits_in_registers(name, batch, device, compiled):
    assert_fits(llama_8b.record(device, name, batch, precision="fast"), compiled)


@pytest.mark.only_on("navi21")
def test_decoding_leaves_room_for_more_waves(name, device, compiled):
    assert own_report(device, compiled, name, 1).registers <= 96


@pytest.mark.only_on("navi21")
def test_instructions_for_each_weight(name, device, compiled):
    loops = own_report(device, compiled, name, 1).main_loops
    assert loops
    assert all(loop.weights for loop in loops)
    figures = sorted(loop.vector_instructions / loop.weights for loop in loops)
    bounds = sorted(INSTRUCTIONS_A_WEIGHT[dtype] for dtype, _ in llama_8b.PRODUCTS[name].weights)
    # Machine code does not say whose a loop is. Where dtypes are mixed, the cheapest is taken for Q4_K's.
    assert figures[0] <= bounds[0]
    assert figures[-1] <= bounds[-1]


@pytest.mark.only_on("navi21")
@pytest.mark.parametrize("batch", [1, 2, 4, 8, 17, 32, 64, 128, 512])
def test_it_fills_the_gpu(name, batch, device):
    assert min(map(llama_8b.workgroups, own_dispatches(llama_8b.record(device, name, batch), name))) >= 128


@pytest.mark.only_on("navi21")
def test_fast_precision_halves_the_prefill_loop(name, device, compiled):
    exact, fast = (
        [loop.vector_instructions / loop.multiply_adds for loop in report.main_loops]
        for report in (own_report(device, compiled, name, 512, **options) for options in ({}, {"precision": "fast"}))
    )
    assert max(fast) <= min(exact) / 2
