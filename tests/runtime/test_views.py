"""A view is its own elements, to everything that takes a tensor."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gpuffn as gf

DOUBLE = gf.Kernel(
    "@compute @workgroup_size(4) fn main(@builtin(local_invocation_index) i: u32) { y[i] += x[i] * 2.0; }",
    bindings={"x": gf.Read(), "y": gf.Write()},
)


@settings(max_examples=60)
@given(st.sampled_from(["f16", "f32"]), st.integers(0, 6), st.integers(0, 6), st.integers(0, 5))
def test_reading_writing_and_copying(dtype, start, other, count):
    expected, new = np.arange(11.0), 20 + np.arange(count)
    x, y = gf.tensor(expected, dtype), gf.tensor(-expected, dtype)
    assert x.span(start, count).numpy().tolist() == expected[start : start + count].tolist()
    x.span(start, count).write(new)
    expected[start : start + count] = new
    assert x.numpy().tolist() == expected.tolist()
    with gf.CommandRecorder() as recorder:
        recorder.write(x.span(other, count), 2 * new)
        recorder.copy(y.span(other, count), x.span(start, count))
        recorder.copy(x.span(0, count), x.span(other, count))
    expected[other : other + count] = 2 * new
    expected[start : start + count] = -np.arange(other, other + count)
    expected[other : other + count] = expected[:count].copy()
    assert x.numpy().tolist() == expected.tolist()


@pytest.mark.parametrize("start", [1, 4, 64])
def test_a_users_kernel_indexes_the_view(start):
    x, y, expected = gf.tensor(np.arange(70.0)), gf.tensor(np.ones(70)), np.ones(70)
    DOUBLE.run(1, x=x.span(start, 4), y=y.span(start + 1, 4))
    expected[start + 1 : start + 5] += 2 * np.arange(start, start + 4)
    assert y.numpy().tolist() == expected.tolist()


def test_a_views_buffer_is_not_given_out():
    with pytest.raises(gf.ArgumentError, match="view from element 4"):
        gf.zeros(8).span(4, 4).buffer  # noqa: B018
