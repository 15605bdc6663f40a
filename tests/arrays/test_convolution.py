"""Convolution and its gradients, against PyTorch."""

from functools import partial

import numpy as np
import pytest
import torch
from torch.nn import functional

import gpuffn as gf
from gpuffn.kernels import convolution, convolution_schedules
from tests.support import assert_close
from tests.support.gradients import assert_gradients

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")

CASES = {
    "plain": ((3, 5, 9, 7), (19, 5, 3, 3), {"padding": 1}),
    "several tiles": ((2, 7, 13, 11), (70, 7, 3, 2), {"padding": "valid"}),
    "strides": ((2, 3, 12, 11), (5, 3, 3, 4), {"stride": (2, 3), "padding": (2, 0)}),
    "strides over the kernel": ((2, 3, 11, 10), (5, 3, 1, 2), {"stride": 3}),
    "strides and dilations": ((2, 3, 17, 19), (5, 3, 3, 4), {"stride": (4, 3), "dilation": (6, 2), "padding": 3}),
    "same, uneven": ((2, 3, 6, 7), (5, 3, 4, 2), {"padding": "same", "dilation": (1, 3)}),
    "groups": ((2, 6, 5, 7), (9, 2, 2, 3), {"groups": 3, "padding": 1}),
    "depthwise": ((3, 5, 15, 14), (10, 1, 3, 3), {"groups": 5, "padding": "same"}),
    "unbatched": ((3, 5, 7), (5, 3, 5, 7), {}),
    "windows of only padding": ((1, 2, 1, 2), (3, 2, 2, 1), {"padding": 4, "stride": (3, 1)}),
    "a split sum": ((2, 67, 5, 3), (5, 67, 3, 3), {"padding": 1}),
    "a signal": ((3, 4, 301), (6, 2, 5), {"stride": 2, "padding": 3, "dilation": 3, "groups": 2}),
    "an unbatched signal": ((3, 37), (5, 3, 4), {"padding": "same"}),
}


@pytest.fixture(params=["tiled", "narrow", "direct", "software"])
def kernel(request, monkeypatch):
    """Every product goes to one kernel, whatever its size."""
    monkeypatch.setattr(convolution, "choose_launch", getattr(convolution_schedules, f"{request.param}_launch"))


def pair(weight_shape, **options):
    name = f"conv{len(weight_shape) - 2}d"
    return [partial(getattr(library, name), **options) for library in (gf, functional)]


def operands(rng, input_shape, weight_shape):
    return [rng.normal(size=shape) for shape in (input_shape, weight_shape, weight_shape[:1])]


@pytest.mark.parametrize(("input_shape", "weight_shape", "options"), CASES.values(), ids=CASES)
def test_values_and_gradients(input_shape, weight_shape, options, kernel, rng):
    assert_gradients(*pair(weight_shape, **options), *operands(rng, input_shape, weight_shape))


@pytest.mark.parametrize("kernel", ["narrow"], indirect=True)
@pytest.mark.parametrize("team_bits", convolution_schedules._TEAM_BITS)
def test_teams_of_every_size(team_bits, kernel, monkeypatch, rng):
    monkeypatch.setattr(convolution_schedules, "_TEAM_BITS", [team_bits])
    shapes = (5, 22, 13, 11), (58, 11, 3, 3)
    assert_gradients(*pair(shapes[1], padding=1, groups=2), *operands(rng, *shapes))


@pytest.mark.parametrize("shapes", [((8, 6, 20, 20), (7, 6, 3, 3)), ((8, 6, 400), (7, 6, 3))])
def test_a_small_layer_copies_nothing(shapes, schedules):
    tensors = [gf.zeros(shape) for shape in shapes]
    convolve = pair(shapes[1])[0]
    for _ in range(3):  # The last comes from a trace.
        with gf.CommandRecorder() as recorder:
            gf.value_and_grad(lambda: convolve(*tensors).sum(), tensors)
            labels = [command.label for command in recorder.commands]
        assert [label for label in labels if label.startswith("co")] == ["conv", "conv_grad_input", "conv_grad_weight"]


def test_a_strided_signal_is_read_where_it_lies():
    x, weight = gf.zeros((9, 4, 2)).T, gf.zeros((3, 4, 6))[..., ::2]
    with gf.CommandRecorder() as recorder:
        gf.conv1d(x, weight)
        assert recorder.get_stats().op_label_counts == {"conv": 1}


def test_views_and_a_replay(schedules, rng):
    shapes = (2, 9, 8, 6), (3, 2, 3, 35), (70,)
    x, weight, bias = (gf.zeros(shape) for shape in shapes)
    with gf.CommandRecorder() as recorder:
        y = gf.conv2d(x.transpose(0, 3, 1, 2)[:, 1::2, ::-1], weight.T[..., ::-1], bias[::-2], padding=2)
        assert recorder.get_stats().op_label_counts == {"conv": 1}  # Nothing is copied.
        graph = recorder.capture()
    for _ in range(2):
        a, b, c = arrays = [rng.normal(size=shape) for shape in shapes]
        for each, array in zip((x, weight, bias), arrays, strict=True):
            each.write(array)
        graph.replay()
        views = a.transpose(0, 3, 1, 2)[:, 1::2, ::-1], b.T[..., ::-1], c[::-2]
        assert_close(y, functional.conv2d(*(torch.tensor(view.copy()) for view in views), padding=2))


@pytest.mark.parametrize("limit", ["span_bytes", "work_budget", "_MOST_INDICES", "MOST_TERMS"])
def test_it_is_cut_to_fit(limit, schedules, device, monkeypatch, rng):
    value = {"span_bytes": 2048, "work_budget": 1 << 18, "_MOST_INDICES": 40, "MOST_TERMS": 32}[limit]
    for owner in (device, convolution, convolution_schedules):
        if hasattr(owner, limit):
            monkeypatch.setattr(owner, limit, value)
    shapes = (2, 6, 21, 19), (10, 3, 5, 4)
    assert_gradients(*pair(shapes[1], stride=(1, 2), padding=(6, 1), groups=2), *operands(rng, *shapes))


def test_the_last_of_many_pixels_are_found():
    """Indices are divided in floats, which is least exact for the largest."""
    x = np.arange(2 * 1021 * 1027, dtype=np.float32).reshape(2, 1, 1021, 1027)
    np.testing.assert_array_equal(gf.conv2d(x[..., 1:], np.ones((1, 1, 1, 1))), x[..., 1:])


def test_a_nan_reaches_only_its_own_windows(kernel):
    x = np.ones((2, 1, 5, 5), np.float32)
    x[0, 0, 0, 0] = np.nan
    expected = functional.conv2d(torch.tensor(x), torch.ones(2, 1, 3, 3), padding=1)
    np.testing.assert_array_equal(gf.conv2d(x, np.ones((2, 1, 3, 3)), padding=1), expected)


def test_an_empty_batch():
    tensors = gf.zeros((0, 2, 5, 5)), gf.ones((3, 2, 2, 2)), gf.ones(3)
    assert gf.conv2d(*tensors).shape == (0, 3, 4, 4)
    _, grads = gf.value_and_grad(lambda: gf.conv2d(*tensors).sum(), tensors)
    for grad, each in zip(grads, tensors, strict=True):
        np.testing.assert_array_equal(grad, np.zeros(each.shape))


@pytest.mark.parametrize("dtype", ["f16", "bf16"])
def test_narrow_floats_are_summed_in_f32(dtype):
    y = gf.conv1d(gf.ones((1, 4096), dtype), gf.ones((1, 1, 4096), dtype))
    assert (y.dtype, y.item()) == (dtype, 4096)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"input": np.ones((5, 5))}, "input must be"),
        ({"input": np.ones((1, 4, 0, 5))}, "no empty spatial axis"),
        ({"input": np.ones((1, 3, 5, 5))}, "must have 4 channels"),
        ({"weight": np.ones((6, 4, 3))}, "2-D kernel"),
        ({"bias": np.ones(5)}, "bias must have shape"),
        ({"groups": 4}, "groups must divide"),
        ({"stride": 0}, "stride must be"),
        ({"stride": 1.5}, "stride must be an integer"),
        ({"padding": (1, 1, 1)}, "padding must be one number"),
        ({"padding": -1}, "padding must be"),
        ({"padding": "full"}, "padding must be one of"),
        ({"padding": "same", "stride": 2}, "stride of 1"),
        ({"dilation": 3}, "window of 7"),
    ],
)
def test_bad_arguments(changes, words):
    with gf.CommandRecorder() as recorder:
        with pytest.raises(gf.Error, match=words):
            gf.conv2d(**{"input": np.ones((1, 4, 5, 5), np.float16), "weight": np.ones((6, 4, 3, 3))} | changes)
        assert not recorder.commands
