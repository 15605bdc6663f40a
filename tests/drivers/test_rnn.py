"""Recurrent layers of real networks' sizes, forward and backward."""

import pytest

import gpuffn as gf
from tests.drivers import llama_8b
from tests.drivers.compiler import compiled_for

pytestmark = pytest.mark.drivers


def dispatches(device, kind, steps, batch, size, **options):
    layer = getattr(gf.nn, kind)(size, size, key=gf.random.key(0), device=device, **options)
    x = gf.zeros((steps, batch, size), device=device)
    with gf.CommandRecorder(device) as recorder:
        gf.value_and_grad(lambda: layer(x)[0].sum(), layer.parameters())
        found = llama_8b.dispatches(recorder)
        recorder.abort()
    return found


@pytest.mark.parametrize("batch", [1, 16, 64])
def test_a_small_lstm_takes_few_dispatches_for_many_steps(batch, device, compiled):
    assert len(dispatches(device, "LSTM", 1000, batch, 128)) < 100


@pytest.mark.parametrize(
    ("kind", "batch", "size"),
    [("LSTM", 16, 128), ("LSTM", 8, 256), ("GRU", 16, 100), ("RNN", 16, 256), ("LSTM", 8, 512), ("LSTM", 64, 1024)],
)
def test_it_fits_in_registers(kind, batch, size, device, compiled):
    found = dispatches(device, kind, 4, batch, size, bidirectional=True)
    own = [each for each in found if each.label.endswith(("_forward", "_backward"))]
    assert own
    assert not [fault for each in own for fault in compiled_for(each, compiled).report.faults]
