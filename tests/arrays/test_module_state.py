"""What a module keeps beside its parameters: buffers, dropout's keys, and its last call."""

import copy
import weakref
from collections import OrderedDict

import numpy as np
import pytest
import torch

import gpuffn as gf
from tests.support import assert_close


def with_buffers(nn, tensor):
    module = nn.Module()
    module.register_buffer("count", tensor(np.array(2**24 + 1, np.int32)))
    module.inner = nn.Linear(2, 2)
    module.inner.register_buffer("mean", tensor(np.zeros(2, np.float32)))
    module.register_buffer("scratch", tensor(np.ones(3, np.float32)), persistent=False)
    module.register_buffer("absent", None)
    return module


def test_buffers_are_pytorchs():
    ours = with_buffers(gf.nn, gf.tensor)
    theirs = with_buffers(torch.nn, torch.tensor)
    theirs.count += 2
    ours.load_state_dict(theirs.state_dict())
    assert list(ours.state_dict()) == list(theirs.state_dict())
    assert list(dict(ours.named_buffers())) == list(dict(theirs.named_buffers()))
    assert len(ours.parameters()) == 2
    assert ours.state_dict()["count"] == 2**24 + 3
    for name in ("inner", "a.b", ""):
        with pytest.raises(gf.ArgumentError, match="name must"):
            ours.register_buffer(name, [1.0])


def test_an_assigned_buffer_is_written_at_each_replay():
    module = gf.nn.Module()
    module.register_buffer("count", np.array(0))
    with gf.CommandRecorder() as recorder:
        module.count = module.count + 1
        graph = recorder.capture()
    module.count = 5
    graph.replay()
    graph.replay()
    assert module.state_dict() == {"count": 7}
    module.count = [1, 2]
    with pytest.raises(gf.StateError, match="replaced"):
        graph.replay()


RANDOM_LAYERS = [lambda: gf.nn.Dropout(0.5), lambda: gf.nn.LSTM(3, 5, bidirectional=True, num_layers=2, dropout=0.5)]


def output_of(layer):
    result = layer(np.ones((4, 3, 3)))
    return (result[0] if isinstance(result, tuple) else result).numpy()


@pytest.mark.parametrize("make", RANDOM_LAYERS)
def test_training_mode_draws_new_masks_and_a_resumed_run_draws_the_same(make):
    layer = make()
    without_key = layer.state_dict()
    assert not np.array_equal(output_of(layer), output_of(layer))
    resumed = make()
    resumed.load_state_dict(layer.eval().state_dict())
    assert resumed.state_dict().keys() == {*without_key, "dropout_key"}
    np.testing.assert_array_equal(output_of(layer), output_of(layer))
    np.testing.assert_array_equal(output_of(layer.train()), output_of(resumed))
    resumed.load_state_dict(without_key)


def test_a_recurrent_layer_made_in_a_recording_draws_anew_at_each_replay():
    with gf.CommandRecorder() as recorder:
        layer = gf.nn.LSTM(3, 5, bidirectional=True, num_layers=2, dropout=0.5, key=gf.tensor(gf.random.key(0)))
        output, _ = layer(np.ones((4, 3, 3)))
        graph = recorder.capture()
    assert not np.array_equal(*(graph.replay() or output.numpy() for _ in range(2)))


def test_a_layer_keeps_nothing_after_eval():
    net = gf.nn.Sequential(gf.nn.Linear(2, 2))
    for _ in range(2):  # The first call is in training mode.
        net(x := gf.ones(2))
        reference = weakref.ref(x)
        del x
        net.eval() if net.training else None
        assert reference() is None
    with pytest.raises(gf.StateError, match="training mode"):
        net[0].backward([1.0, 1.0])


def test_a_deep_copy_is_a_module_of_its_own():
    net = gf.nn.Sequential(gf.nn.Linear(3, 3), gf.nn.Dropout(0.5), gf.nn.Linear(3, 3), gf.nn.Embedding(3, 3))
    net[2].weight = net[0].weight
    net[3].quantize("f16")
    output_of(net[1])
    twin = copy.deepcopy(net)
    np.testing.assert_equal(twin.state_dict(), net.state_dict())
    np.testing.assert_array_equal(output_of(twin[1]), output_of(net[1]))
    assert len(twin.parameters()) == len(net.parameters()) == 3
    twin[0].weight = np.zeros((3, 3))
    assert not twin[2].weight.numpy().any()
    assert net[0].weight.numpy().all()


@pytest.mark.parametrize(
    "make",
    [
        lambda nn: nn.Embedding(5, 3, padding_idx=-1),
        lambda nn: nn.LayerNorm((2, 4)),
        lambda nn: nn.RMSNorm((3, 2, 4)),
        lambda nn: nn.Sequential(OrderedDict(a=nn.Linear(4, 2), b=nn.LayerNorm(4), c=nn.Dropout(0, True)))[1:],
        lambda nn: nn.Sequential().append(nn.LayerNorm(4)),
    ],
)
def test_constructors_are_pytorchs(make, rng):
    ours = make(gf.nn)
    theirs = make(torch.nn).double()
    x = rng.normal(size=(3, 2, 4))
    if isinstance(ours, gf.nn.Embedding):
        assert ours.weight.numpy().any(-1).tolist() == [True] * 4 + [False]
        x = np.array([[4, 0, 4], [1, 1, 3]])
    for param in theirs.parameters():
        torch.nn.init.normal_(param)
    ours.load_state_dict(theirs.state_dict())
    loss, grads = gf.value_and_grad(lambda: (ours(x) ** 2).sum(), ours.parameters())
    (expected := (theirs(torch.tensor(x)) ** 2).sum()).backward()
    assert_close(loss, expected.detach())
    for got, param in zip(grads, theirs.parameters(), strict=True):
        assert_close(got, param.grad)
