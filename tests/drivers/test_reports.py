"""The judge itself: it reads machine code rightly, and sees a shader that is over the bounds."""

import pytest

import gpuffn as gf
from tests.drivers.reports import AmdReport

pytestmark = pytest.mark.drivers


def machine_code(*lines):
    return "\n".join(line if line.endswith(":") else f"\t{line} ; 0" for line in lines)


@pytest.mark.parametrize("to_float", ["v_cvt_f32_ubyte1_e32", "v_add_f32_e32"])
def test_weights_are_counted_in_the_innermost_loop_that_multiplies(to_float):
    turn = [to_float] * 68 + ["v_fmac_f32_e32"] * 136 + ["v_and_b32_e32"] * 16 + ["s_waitcnt"]
    inner, last = ["BB2:", *turn, "s_cbranch_scc1 BB2"], ["BB3:", "v_mul_f32_e32", "s_branch BB3"]
    (loop,) = AmdReport(machine_code("BB1:", "v_mov_b32_e32", *inner, "s_branch BB1", *last)).main_loops
    assert (loop.vector_instructions, loop.multiply_adds, loop.weights) == (220, 136, 64)


def test_a_dot_product_of_bytes_is_four_multiply_adds_and_its_scale_none():
    (loop,) = AmdReport(machine_code("BB1:", *["v_dot4c_i32_i8"] * 8, "v_fmac_f32_e32", "s_branch BB1")).main_loops
    assert (loop.vector_instructions, loop.multiply_adds) == (9, 32)


def test_a_matrix_instruction_is_its_lanes_share_of_the_multiply_adds():
    (loop,) = AmdReport(machine_code("BB1:", *["v_wmma_f32_16x16x16_f16"] * 2, "v_mul_f32", "s_branch BB1")).main_loops
    assert (loop.vector_instructions, loop.multiply_adds) == (3, 256)


@pytest.mark.parametrize(("sums", "is_over"), [(4, False), (60, True)])
def test_a_shader_with_too_many_sums_is_caught(sums, is_over, device, compiled):
    source = """@compute @workgroup_size(64) fn main(@builtin(local_invocation_index) lane: u32) {
        {% for i in range(sums) %} var sum{{ i }} = vec4f(); {% endfor %}
        for (var turn = 0u; turn < params.turns; turn++) {
            let x = vec4f(y[lane + turn], y[lane + 64u], y[lane + 128u], y[lane + 192u]);
            {% for i in range(sums) %} sum{{ i }} = sum{{ i }} * x + {{ i }}.5; {% endfor %}
        }
        {% for i in range(sums) %} y[lane + {{ 64 * i }}u] = length(sum{{ i }}); {% endfor %}
    }"""
    kernel = gf.Kernel(source, bindings={"y": gf.Write()}, params={"turns": "u32"})
    kernel.run(1, y=gf.zeros(4096, device=device), turns=9, template={"sums": sums})
    assert bool(compiled[-1].report.faults) == is_over
