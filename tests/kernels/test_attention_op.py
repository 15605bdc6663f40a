import gc

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import gpuffn as gf
from gpuffn.runtime.commands import Dispatch
from tests.support import assert_close


def reference(q, k, v, mask=None, causal=False, scale=None, window=None):
    """PyTorch's, with the broadcasting and the band spelled out."""
    queries, keys = q.shape[-2], k.shape[-2]
    if q.ndim > 2 and q.shape[-3] > 1:
        k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) if x.ndim > 2 else x for x in (k, v))
    leading = torch.broadcast_shapes(q.shape[:-2], k.shape[:-2], v.shape[:-2])
    q, k, v = (x.expand(*leading, *x.shape[-2:]) for x in (q, k, v))
    behind = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)
    bias = torch.zeros(*leading, queries, keys, dtype=torch.float64) + (0 if mask is None else mask)
    if causal or window:
        bias = bias.masked_fill((behind < 0) | (behind >= (window or keys)), -torch.inf)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, bias, scale=scale)


def normals(rng, *shapes):
    return [rng.standard_normal(shape).astype(np.float32) for shape in shapes]


def assert_near(got, expected, tolerance=1e-4):
    """Operands are about 1, and a gradient may cancel to exactly 0."""
    assert got.shape == expected.shape
    np.testing.assert_allclose(got, expected, 0, tolerance * max(1, np.abs(expected).max(initial=0)), equal_nan=False)


def check(arrays, device=None, upload=gf.tensor, tolerance=1e-4, **options):
    """The output and every gradient. A fourth array is the mask."""
    leaves = [torch.tensor(each, dtype=torch.float64, requires_grad=True) for each in arrays]
    expected = reference(*leaves, **options)
    (weights,) = normals(np.random.default_rng(0), expected.shape)
    grads = torch.autograd.grad((expected * torch.tensor(weights)).sum(), leaves, materialize_grads=True)
    tensors, outputs = [upload(each, device=device) for each in arrays], []

    def loss():
        outputs.append(gf.attention(*tensors[:3], mask=tensors[3] if tensors[3:] else None, **options))
        return (outputs[0] * weights).sum()

    _, found = gf.value_and_grad(loss, tensors)
    for got, wanted in zip([*outputs, *found], [expected.detach(), *grads], strict=True):
        assert_near(got.numpy(), wanted.numpy(), tolerance)
    return outputs[0]


@st.composite
def problems(draw):
    def some_ones(shape):
        return tuple(draw(st.sampled_from([size, size, 1])) for size in shape[draw(st.integers(0, len(shape))) :])

    batch = draw(st.sampled_from([(), (2,), (2, 3)]))
    key_heads, group = draw(st.integers(1, 2)), draw(st.integers(1, 3))
    queries, keys = (draw(st.sampled_from([7, 1, 2, 18, 37, 70])) for _ in range(2))
    key_size, value_size = (draw(st.sampled_from([8, 1, 6, 20, 64])) for _ in range(2))
    shapes = [
        (*batch, key_heads * group, queries, key_size),
        (*some_ones(batch), key_heads, keys, key_size),
        (*some_ones(batch), key_heads, keys, value_size),
    ]
    if draw(st.booleans()):
        shapes.append(some_ones((*batch, key_heads * group, queries, keys)))
    options = {
        "causal": st.booleans(),
        "window": st.none() | st.integers(1, 40),
        "scale": st.sampled_from([None, -0.3]),
    }
    return shapes, draw(st.fixed_dictionaries(options))


@settings(max_examples=14)
@given(problems(), st.integers(0, 99))
def test_values_and_gradients_are_pytorchs(problem, seed):
    rng, (shapes, options) = np.random.default_rng(seed), problem
    arrays = normals(rng, *shapes)
    for mask in arrays[3:]:
        mask[rng.random(mask.shape) < 0.3] = -np.inf
    check(arrays, **options)


@pytest.mark.parametrize(
    "shapes",
    [
        [(5, 4), (9, 4), (9, 8)],
        [(1, 5, 4), (2, 3, 9, 4), (1, 9, 4)],
        [(2, 6, 512), (1, 530, 512), (1, 530, 511)],
        [(2, 1, 2, 4, 3, 4), (1, 2, 1, 2, 5, 4), (2, 2, 1, 2, 5, 4)],
    ],
    ids=["no heads", "one query head", "the largest heads", "more axes than the kernel has"],
)
def test_unusual_shapes(shapes, rng):
    check(normals(rng, *shapes), causal=True)


@pytest.mark.parametrize(
    ("batch", "heads", "queries", "keys"), [(0, 2, 3, 3), (1, 0, 3, 3), (1, 2, 0, 3), (1, 2, 3, 0)]
)
def test_empty_shapes_give_zeros(batch, heads, queries, keys):
    tensors = [gf.ones((batch, heads, tokens, 4)) for tokens in (queries, keys, keys)]
    np.testing.assert_array_equal(gf.attention(*tensors).numpy(), np.zeros(tensors[0].shape, np.float32), strict=True)
    for grad, x in zip(gf.value_and_grad(lambda: gf.attention(*tensors).sum(), tensors)[1], tensors, strict=True):
        np.testing.assert_array_equal(grad.numpy(), np.zeros(x.shape, np.float32), strict=True)


VIEWS = {
    "tokens first": lambda x, device: gf.tensor(x.swapaxes(0, 1)).transpose(1, 0, 2),
    "transposed": lambda x, device: gf.tensor(x.T).T,
    "backwards": lambda x, device: gf.tensor(x[::-1, ::-1])[::-1, ::-1],
    "in a cache": lambda x, device: gf.tensor(np.pad(x, [(0, 0), (1, 3), (4, 4)], constant_values=np.nan))[
        :, 1:-3, 4:-4
    ],
    "unaligned": lambda x, device: gf.tensor(np.pad(x, [(0, 0), (0, 0), (1, 3)], constant_values=np.nan))[..., 1:-3],
}


@pytest.mark.parametrize("view", VIEWS)
def test_views(view, rng):
    check(normals(rng, (4, 6, 8), (2, 12, 8), (2, 12, 4), (4, 6, 12)), upload=VIEWS[view], causal=True)


def test_f16_is_summed_in_f32(rng):
    arrays = [each.astype(np.float16) for each in normals(rng, (2, 9, 8), (1, 21, 8), (1, 21, 6))]
    assert check(arrays, tolerance=1e-3).dtype == "f16"


def test_booleans_say_what_to_keep(rng):
    arrays, keep = normals(rng, (2, 5, 4), (2, 7, 4), (2, 7, 4)), rng.random((5, 7)) < 0.6
    keep[2] = False
    expected = torch.nn.functional.scaled_dot_product_attention(*map(torch.tensor, arrays), torch.tensor(keep))
    for mask in keep, torch.tensor(keep).expand(2, 5, 7), gf.tensor(keep) != 0:
        got = gf.attention(*arrays, mask=mask).numpy()
        assert_close(got, expected)
        assert not got[:, 2].any()


def test_the_lowest_float_hides_nothing_by_itself(rng):
    q, k, v = arrays = normals(rng, (1, 3, 4), (1, 7, 4), (1, 7, 4))
    mask = np.full((3, 7), np.finfo(np.float32).min)
    mask[0, :3] = 0
    check([*arrays, mask])
    assert_close(gf.attention(q, k, v, mask=mask).numpy()[0, 1], v[0].mean(0))


@pytest.mark.parametrize("which", range(4))
def test_nan_propagates(which, rng):
    arrays = normals(rng, (2, 5, 4), (2, 20, 4), (2, 20, 4), (2, 5, 20))
    arrays[which][1, 2, 3] = np.nan
    expected = reference(*(torch.tensor(each).double() for each in arrays)).isnan().numpy()
    assert expected.any()
    np.testing.assert_array_equal(np.isnan(gf.attention(*arrays[:3], mask=arrays[3]).numpy()), expected)


@pytest.mark.parametrize(("queries", "keys"), [(2, 70_000), (70_000, 2)])
def test_a_sequence_longer_than_the_loop_cap(queries, keys, rng):
    check(normals(rng, (1, queries, 4), (1, keys, 4), (1, keys, 4)))


def test_a_window_across_two_stretches_of_keys(rng):
    check(normals(rng, (1, 9, 4), (1, 8196, 4), (1, 8196, 4)), window=20)


def test_operands_larger_than_a_binding(small_device, rng):
    check(normals(rng, (2, 140, 128), (1, 150, 128), (1, 150, 128), (140, 150)), small_device, window=100)


def test_dispatches_keep_to_the_budget_and_the_grid(device, monkeypatch, rng):
    arrays = normals(rng, (15, 40, 4), (15, 40, 4), (15, 40, 4))
    monkeypatch.setitem(device.limits, "max-compute-workgroups-per-dimension", 3)
    monkeypatch.setattr(device, "work_budget", 1 << 20)
    with gf.CommandRecorder() as recorder:
        output = gf.attention(*arrays)
        dispatches = [each for each in recorder.commands if isinstance(each, Dispatch)]
    assert all(0 < each.cost <= device.work_budget for each in dispatches)
    assert any(each.grid[1] > 1 for each in dispatches)
    assert_close(output, reference(*(torch.tensor(each).double() for each in arrays)))


def test_a_graph_replays_both_passes_exactly(rng):
    shapes = (2, 5, 6), (1, 9, 6), (1, 9, 6)
    tensors = [gf.zeros(shape) for shape in shapes]

    def step():
        return gf.value_and_grad(lambda: (gf.attention(*tensors, causal=True) ** 2).sum(), tensors)

    with gf.CommandRecorder() as recorder:
        loss, grads = step()
        graph = recorder.capture()
    for _ in range(2):
        for x, values in zip(tensors, normals(rng, *shapes), strict=True):
            x.write(values)
        graph.replay()
        eager_loss, eager_grads = step()
        assert loss.item() == eager_loss.item() > 0
        for got, expected in zip(grads, eager_grads, strict=True):
            np.testing.assert_array_equal(got.numpy(), expected.numpy())


def test_memory_is_linear_in_the_tokens(device):
    def held(tokens):
        tensors, mask = [gf.zeros((2, tokens, 8)) for _ in range(3)], np.broadcast_to(True, (tokens, tokens))
        gc.collect()
        before = device.allocated_bytes
        with gf.CommandRecorder() as recorder:
            gf.value_and_grad(lambda: gf.attention(*tensors, causal=True, mask=mask).sum(), tensors)
            during = device.allocated_bytes  # a recording holds all that its commands use
            recorder.abort()
        return during - before

    assert 0 < held(5000) <= 12 * held(500)


@pytest.mark.parametrize(
    ("shapes", "options", "words"),
    [
        ([(4,), (3, 4), (3, 4)], {}, "heads, tokens, size"),
        ([(3, 8), (3, 4), (3, 4)], {}, "the size of q"),
        ([(3, 4), (3, 4), (2, 4)], {}, "the tokens of v"),
        ([(3, 4), (3, 4), (3, 513)], {}, "1 to 512"),
        ([(3, 1, 4), (2, 1, 4), (2, 1, 4)], {}, "a multiple of the heads"),
        ([(3, 1, 1, 4), (2, 1, 1, 4), (1, 1, 4)], {}, "broadcast together"),
        ([(3, 4)] * 3, {"mask": np.zeros((3, 2))}, "mask must broadcast"),
        ([(3, 4)] * 3, {"mask": [1, 1, 0]}, "mask must hold floats"),
        ([(3, 4)] * 3, {"window": 0}, "window must be at least 1"),
        ([(3, 4)] * 3, {"scale": np.nan}, "scale must be finite"),
        ([(3, 4)] * 3, {"causal": "yes"}, "causal must be True or False"),
    ],
)
def test_bad_arguments_record_nothing(shapes, options, words):
    with gf.CommandRecorder() as recorder:
        with pytest.raises((gf.ArgumentError, gf.ArgumentTypeError), match=words):
            gf.attention(*map(gf.zeros, shapes), **options)
        assert not recorder.commands
