import numpy as np
import pytest

import gpuffn as gf
from tests.support import assert_close, oracles

AFFINE = """// Grüße
override OFFSET: f32 = 0.0;
@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) local: u32) {
    let i = group_index(group) * 64u + local;
    if i < params.count { value[i] = index[i] * params.factor + f32(params.shift) + OFFSET; }
}
"""
DECLARATION = {
    "bindings": {"index": gf.Read("f32"), "value": gf.Write("f32")},  # named as the accessors' own variables are
    "params": {"count": "u32", "factor": "f32", "shift": "i32"},
    "fold_grid": True,
}


@pytest.mark.parametrize("saved", [None, "\n", "\r\n"])
def test_text_or_a_file_runs_replays_and_profiles(saved, tmp_path):
    source = AFFINE
    if saved:
        source = tmp_path / "kernel.wgsl"
        source.write_text(AFFINE, encoding="utf-8-sig", newline=saved)
    kernel, x, y = gf.Kernel(source, **DECLARATION), gf.tensor([1.0, 2.0]), gf.zeros(2)
    kernel.run(1, index=[1, 2], value=y, count=2, factor=0.5, shift=-3, constants={"OFFSET": 100})
    assert y.numpy().tolist() == [97.5, 98]
    recorder = gf.create_profiling_recorder()
    kernel.record(recorder, 1, index=x, value=y, count=2, factor=2, shift=1)
    graph = recorder.capture()
    x.write([5, 6])
    graph.replay()
    assert y.numpy().tolist() == [11, 13]
    assert list(recorder.resolve_profile_timings()) == ["kernel"]


@pytest.mark.parametrize("dtype", ["q4_k", "q5_0", "f16"])
def test_decoders_and_the_library(dtype, rng):
    kernel = gf.Kernel(
        """{{ use("lib/activations.wgsl") }}
        @compute @workgroup_size(1) fn main(@builtin(workgroup_id) id: vec3u) { y[id.x] = silu(w_quad(id.x, 70u).z); }""",
        bindings={"w": gf.Weights(), "y": gf.Write()},
    )
    (weight, values), y = oracles.random_weight(rng, dtype, 5, 300), gf.zeros(5)
    kernel.run(5, w=weight, y=y)
    assert_close(y, oracles.silu(values[:, 282]))


@pytest.mark.parametrize(
    "prefix", ["", "{% if true %}\n{% for i in range(3) %}\n// {{ i }}\n{% endfor %}{% endif %}\n"]
)
@pytest.mark.parametrize("fault", ["OFSET", "1u"])
def test_a_shader_error_shows_the_users_own_line(prefix, fault, tmp_path):
    path = tmp_path / "mine.wgsl"
    path.write_text(prefix + AFFINE.replace("+ OFFSET", f"+ {fault}"), encoding="utf-8")
    with pytest.raises(gf.ShaderError) as caught:
        gf.Kernel(path, **DECLARATION).run(1, index=[1], value=gf.zeros(1), count=1, factor=1, shift=0)
    assert f"mine:{6 + prefix.count(chr(10))}:" in str(caught.value)
    assert f"+ {fault};" in str(caught.value)


def test_errors():
    kernel, y = gf.Kernel(AFFINE, **DECLARATION), gf.zeros(1)
    right = {"index": [1], "value": y, "count": 1, "factor": 1, "shift": 0}
    for wrong, words in [
        ({"count": -1}, "count must be from 0"),
        ({"count": 1.5}, "count must be an integer"),
        ({"factor": None}, "factor must be a number"),
        ({"value": None}, "needs the binding value"),
        ({"value": np.zeros(1)}, "value must be a Tensor"),
        ({"index": gf.zeros(1, "u32")}, "index must be a tensor of f32"),
        ({"index": y}, "must not share memory"),
        ({"other": 1}, "other"),
        ({"constants": {"NOPE": 1}}, "OFFSET"),
    ]:
        with pytest.raises(gf.Error, match=words):
            kernel.run(1, **right | wrong)
    for source, options, words in [
        ("missing.wgsl", {}, "Cannot read"),
        ("{% if %}", {}, "kernel:1"),
        (AFFINE, {"params": {"count": "f64"}}, "must be one of"),
        (AFFINE, {"params": {"label": "u32"}}, "distinct names"),
        (AFFINE, {"bindings": {"index": "f32"}}, "a Read"),
    ]:
        with pytest.raises(gf.Error, match=words):
            gf.Kernel(source, **DECLARATION | options).run(1, **right)


def test_equal_template_values_are_different_shaders():
    kernel = gf.Kernel(
        "@compute @workgroup_size(1) fn main() { y[0] = f32({{ n[0] }} / 2); }", bindings={"y": gf.Write()}
    )
    for value, expected in [(1, 0), (1.0, 0.5)]:
        kernel.run(1, y=(y := gf.zeros(1)), template={"n": (value,)})
        assert y.numpy()[0] == expected
    with pytest.raises(gf.ArgumentTypeError, match="tuples"):
        kernel.run(1, y=y, template={"n": [1]})
