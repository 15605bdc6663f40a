"""Atomic bindings."""

import numpy as np
import pytest

import gpuffn as gf

SOURCE = """
@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3u) {
    if id.x < params.count {
        atomicAdd(&counts[values[id.x] + 3], 1u);
        atomicMin(&least[0], values[id.x]);
    }
}
"""


def test_a_histogram_starts_anew_at_each_replay(rng):
    bindings = {"values": gf.Read("i32"), "counts": gf.Write("u32", atomic=True), "least": gf.Write("i32", atomic=True)}
    kernel = gf.Kernel(SOURCE, bindings=bindings, params={"count": "u32"})
    values = gf.zeros(1000, "i32")
    with gf.CommandRecorder() as recorder:
        counts = gf.zeros(9, "u32")
        least = gf.tensor([99])
        kernel.record(recorder, 16, values=values, counts=counts[1:], least=least, count=1000)
        graph = recorder.capture()
    for low in (-3, 1):
        values.write(drawn := rng.integers(low, 5, 1000))
        graph.replay()
        assert counts.numpy().tolist() == np.bincount(drawn + 4).tolist()
        assert least.item() == low


@pytest.mark.parametrize("options", [{"dtype": "f32"}, {"dtype": "bool"}, {"dtype": "u32", "quads": True}])
def test_what_wgsl_lacks_is_refused(options):
    with pytest.raises(gf.ArgumentError, match="atomic binding"):
        gf.Write(**options, atomic=True)
