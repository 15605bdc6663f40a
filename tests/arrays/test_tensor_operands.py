"""Layers, draws and the network ops leave their tensors on the device, so that a graph follows them."""

import ml_dtypes
import numpy as np
import pytest
import torch

import gpuffn as gf
from tests.support import assert_close


def flat(value):
    return [value] if isinstance(value, gf.Tensor) else [leaf for item in value for leaf in flat(item)]


def captured(work):
    with gf.CommandRecorder() as recorder:
        result = work()
        return result, recorder.capture()


def test_a_graph_follows_the_lengths(rng):
    """The oracle is the same layer with a list of lengths, which the tests of the layers compare with PyTorch's."""
    layer = gf.nn.LSTM(3, 5, num_layers=2, batch_first=True, dropout=0.3, bidirectional=True)
    x = gf.zeros((3, 7, 3))
    lengths = gf.tensor([4, 4, 4])

    def step(lengths):
        output, final = layer(x, lengths=lengths, key=gf.random.key(1))
        return flat([output, final, layer.backward(output, final), layer.grads.values()])

    results, graph = captured(lambda: step(lengths))
    for given in ([3, 7, 3], [1, 5, 6]):
        values = np.where((np.arange(7)[:, None] < given)[..., None], rng.normal(size=(7, 3, 3)), np.nan)
        x.write(values.swapaxes(0, 1))
        lengths.write(given)
        graph.replay()
        for got, wanted in zip(results, step(given), strict=True):
            assert_close(got, wanted.numpy())


def test_a_length_out_of_range_in_a_tensor_gives_nan():
    _, (final, _) = gf.nn.LSTM(3, 5, bidirectional=True)(gf.ones((4, 4, 3)), lengths=gf.tensor([0, 2, 5, -1]))
    assert np.isnan(final.numpy()[0]).all(-1).tolist() == [True, False, True, True]


def test_batch_sizes_in_a_tensor_cannot_be_captured():
    layer = gf.nn.LSTM(3, 5, bidirectional=True)
    sizes = gf.tensor([4, 4, 4])
    assert layer(gf.ones((12, 3), "bf16"), batch_sizes=sizes)[1][0].shape == (2, 4, 5)
    with pytest.raises(gf.StateError, match="batch_sizes"):
        captured(lambda: layer(gf.ones((12, 3)), batch_sizes=sizes))


def test_a_graph_follows_the_keys_that_it_derives():
    key = gf.zeros(2, "u32")
    step = gf.tensor(0)
    (keys, folded), graph = captured(lambda: (gf.random.split(key, (2, 3)), gf.random.fold_in(key, step)))
    key.write(gf.random.key(7))
    step.write(-5)
    graph.replay()
    np.testing.assert_array_equal(keys, gf.random.split(gf.random.key(7), (2, 3)))
    np.testing.assert_array_equal(folded, gf.random.fold_in(gf.random.key(7), -5))


@pytest.mark.parametrize(
    "op",
    [
        lambda x, ids: gf.linear(x[[0, 1, 0]], [x[0] * ids[0], x[1], x[0], x[1]]),
        lambda x, ids: gf.rope(x, [ids[0], ids[1]]),
        lambda x, ids: gf.cross_entropy(x, [ids[0], ids[1]]),
        lambda x, ids: gf.attention(x, x, x, mask=[ids > 0, ids > 2]),
        lambda x, ids: gf.random.bernoulli(gf.random.key(0), [ids[0] / 3, ids[1] / 3]),
    ],
)
def test_a_graph_follows_tensors_in_lists(op, rng):
    x = gf.tensor(rng.normal(size=(2, 4)))
    ids = gf.tensor([0, 0])
    result, graph = captured(lambda: op(x, ids))
    ids.write([3, 1])
    graph.replay()
    assert_close(result.astype("f32"), op(x, np.array([3, 1])).numpy().astype(float))


@pytest.mark.parametrize("how", ["assign", "load"])
def test_a_graph_follows_the_tensor_that_a_parameter_is_given(how):
    layer = gf.nn.Linear(2, 1, bias=False)
    layer.weight = [[1.0, 2.0]]

    def double():
        if how == "assign":
            layer.weight = layer.weight * 2
        else:
            layer.load_state_dict({"weight": layer.weight * 2})

    _, graph = captured(double)
    graph.replay()
    graph.replay()
    assert layer.weight.numpy().tolist() == [[4, 8]]


def test_attention_takes_a_bool_mask_and_bf16(rng):
    q, k, v = rng.integers(-8, 9, (3, 2, 5, 4)) / 8
    mask = rng.random((5, 5)) < 0.5
    mask[0] = False
    expected = torch.nn.functional.scaled_dot_product_attention(*map(torch.tensor, (q, k, v, mask)))
    output = gf.attention(*(gf.tensor(each, "bf16") for each in (q, k, v)), mask=gf.tensor(mask))
    assert output.dtype == "bf16"
    np.testing.assert_allclose(output.numpy().astype(float), expected, rtol=2**-8, atol=1e-6)


@pytest.mark.parametrize(
    ("op", "dtype"),
    [
        (lambda x, w: gf.linear(x, w), "f32"),
        (lambda x, w: gf.rms_norm(x, w[0]), "f32"),
        (lambda x, w: gf.layer_norm(x, w[0], w[1]), "f32"),
        (lambda x, w: gf.cross_entropy(x, [0, 3, 1]), "f32"),
        (lambda x, w: gf.rope(x, [0, 3, 1]), "bf16"),
        (lambda x, w: gf.softmax(x), "bf16"),
        (lambda x, w: gf.nn.Dropout()(x, key=gf.random.key(0)), "f32"),
    ],
)
def test_the_network_ops_take_bf16(op, dtype, rng):
    arrays = [(rng.integers(-8, 9, shape) / 8).astype(ml_dtypes.bfloat16) for shape in [(3, 4), (4, 4)]]
    got, wanted = (op(*(gf.tensor(each, kind) for each in arrays)) for kind in ("bf16", "f32"))
    assert got.dtype == dtype
    np.testing.assert_allclose(got.numpy().astype(float), wanted, rtol=2**-7 if dtype == "bf16" else 1e-6, atol=1e-6)
