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


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("GRU", {"batch_first": True}),
        ("LSTM", {"bidirectional": True, "num_layers": 2, "dropout": 0.3, "proj_size": 2, "first_step_bias": False}),
    ],
)
def test_a_graph_follows_the_lengths(name, options, rng):
    """The oracle is the same layer with a list of lengths, which the tests of the layers compare with PyTorch's."""
    layer = getattr(gf.nn, name)(3, 5, **options)
    is_batch_first = options.get("batch_first")
    x = gf.zeros((3, 4, 3) if is_batch_first else (4, 3, 3))
    lengths = gf.tensor([4, 4, 4])

    def step(lengths):
        def loss():
            outputs = flat(layer(x, lengths=lengths, key=gf.random.key(1)))
            return sum(gf.sin(each + 1).sum() for each in outputs), outputs

        return flat(gf.value_and_grad(loss, [x, *layer.parameters()], has_aux=True))

    results, graph = captured(lambda: step(lengths))
    for given in ([2, 4, 2], [1, 2, 3]):
        values = np.where((np.arange(4)[:, None] < given)[..., None], rng.normal(size=(4, 3, 3)), np.nan)
        x.write(values.swapaxes(0, 1) if is_batch_first else values)
        lengths.write(given)
        graph.replay()
        for got, wanted in zip(results, step(given), strict=True):
            assert_close(got, wanted.numpy())


def test_a_length_out_of_range_in_a_tensor_gives_nan():
    _, final = gf.nn.GRU(3, 5)(gf.ones((4, 4, 3)), lengths=gf.tensor([0, 2, 5, -1]))
    assert np.isnan(final.numpy()[0]).all(-1).tolist() == [True, False, True, True]


def test_batch_sizes_in_a_tensor_cannot_be_captured():
    layer = gf.nn.GRU(3, 5)
    sizes = gf.tensor([2, 1])
    assert layer(gf.ones((3, 3)), batch_sizes=sizes)[1].shape == (1, 2, 5)
    with pytest.raises(gf.StateError, match="batch_sizes"):
        captured(lambda: layer(gf.ones((3, 3)), batch_sizes=sizes))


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
        lambda x, ids: gf.linear(x, [x[0] * ids[0], x[1]]),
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


def test_attention_takes_a_bool_mask(rng):
    q, k, v = rng.normal(size=(3, 2, 5, 4))
    mask = rng.random((5, 5)) < 0.5
    mask[0] = False
    expected = torch.nn.functional.scaled_dot_product_attention(*map(torch.tensor, (q, k, v, mask)))
    assert_close(gf.attention(q, k, v, mask=gf.tensor(mask)), expected)


@pytest.mark.parametrize(
    ("op", "dtype"),
    [
        (lambda x, w: gf.linear(x, w, w[:, 0], residual=x, multiplier=x), "f32"),
        (lambda x, w: gf.fused_ffn(x, w, w), "f32"),
        (lambda x, w: gf.rms_norm(x, w[0]), "f32"),
        (lambda x, w: gf.layer_norm(x, w[0], w[1]), "f32"),
        (lambda x, w: gf.cross_entropy(x + w[0], [0, 3, 1]), "f32"),
        (lambda x, w: gf.attention(x, w, w, mask=x), "bf16"),
        (lambda x, w: gf.rope(x + w[0], [0, 3, 1]), "bf16"),
        (lambda x, w: gf.softmax(x + w[0]), "bf16"),
        (lambda x, w: gf.nn.Dropout()(x + w[0], key=gf.random.key(0)), "f32"),
        (lambda x, w: gf.nn.GRU(4, 4, key=gf.random.key(0))(x, w[:1])[0], "f32"),
    ],
)
def test_the_network_ops_take_bf16(op, dtype, rng):
    arrays = [(rng.integers(-8, 9, shape) / 8).astype(ml_dtypes.bfloat16) for shape in [(3, 4), (4, 4)]]

    def run(kind):
        inputs = [gf.tensor(each, kind) for each in arrays]
        (_, y), grads = gf.value_and_grad(lambda: (((y := op(*inputs)) * y).sum(), y), inputs, has_aux=True)
        return [y, *grads]

    results = run("bf16")
    assert results[0].dtype == dtype
    for got, wanted in zip(results, run("f32"), strict=True):
        np.testing.assert_allclose(got.astype("f32"), wanted, rtol=2**-6, atol=2**-6 if dtype == "bf16" else 1e-5)
