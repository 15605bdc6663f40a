"""The module tree and the optimizers, against PyTorch's."""

import numpy as np
import pytest
import torch

import gpuffn as gf
from tests.support import assert_close


def make(nn, base, parameter):
    class Net(base):
        def __init__(self):
            super().__init__()
            self.embed, self.scale = nn.Embedding(7, 8), parameter(np.ones(8, np.float32))
            blocks = [nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8), nn.Dropout(0.5)) for _ in range(2)]
            self.blocks = getattr(nn, "ModuleList", list)(blocks)
            self.rnn, self.head = nn.GRU(8, 8), nn.Linear(8, 7, bias=False)
            self.head.weight = self.embed.weight

        def __call__(self, ids):
            x = self.embed(ids) * self.scale
            for block in [*self.blocks, self.blocks[0]]:
                x = x + block(x)
            return self.head(self.rnn(x)[0])

    return Net().eval()


@pytest.fixture
def nets():
    torch.manual_seed(0)
    ours, theirs = (
        make(gf.nn, gf.nn.Module, gf.nn.Parameter),
        make(torch.nn, torch.nn.Module, lambda x: torch.nn.Parameter(torch.tensor(x))),
    )
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def test_names_are_pytorchs(nets):
    ours, theirs = nets
    assert list(ours.state_dict()) == list(theirs.state_dict())
    assert [name for name, _ in ours.named_parameters()] == [name for name, _ in theirs.named_parameters()]


def test_a_captured_training_step_is_pytorchs(nets, rng):
    (ours, theirs), data = nets, rng.integers(0, 7, (6, 2, 5, 3))
    settings = {"lr": 0.01, "betas": (0.8, 0.99), "eps": 1e-3, "weight_decay": 0.2}
    optimizer, oracle = (
        gf.optim.AdamW(ours.parameters(), **settings),
        torch.optim.AdamW(theirs.parameters(), **settings),
    )
    batch = gf.zeros(data.shape[1:], "i32")
    with gf.CommandRecorder() as recorder:
        loss, grads = gf.value_and_grad(lambda: gf.cross_entropy(ours(batch[0]), batch[1]), ours.parameters())
        grads, norm = gf.optim.clip_grad_norm(grads, 2.0)
        optimizer.step(grads)
        step = recorder.capture()
    for index, (ids, targets) in enumerate(torch.tensor(data)):
        optimizer.lr = oracle.param_groups[0]["lr"] = 0.01 * (1 + index)
        batch.write(data[index])
        step.replay()
        oracle.zero_grad()
        (expected := torch.nn.functional.cross_entropy(theirs(ids).transpose(1, 2), targets)).backward()
        assert_close(norm, torch.nn.utils.clip_grad_norm_(theirs.parameters(), 2.0))
        assert_close(loss, expected.detach())
        oracle.step()
    for got, wanted in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert_close(got, wanted.detach())
    assert_close(optimizer.state_dict()["state"][1]["exp_avg"], oracle.state_dict()["state"][1]["exp_avg"])


@pytest.mark.parametrize(
    ("name", "settings"), [("Rprop", {"etas": (0.1, 3.0)}), ("AdamW", {"lr": 0.3, "betas": (0.5, 0.6)})]
)
def test_a_graph_follows_an_optimizers_new_state(name, settings):
    theirs, grad = torch.nn.Parameter(torch.ones(3)), [1.0, -2.0, 0.5]
    oracle, ours = getattr(torch.optim, name)([theirs], **settings), gf.ones(3)
    optimizer = getattr(gf.optim, name)([ours])
    optimizer.step([grad], recorder=(recorder := gf.CommandRecorder()))
    step, theirs.grad = recorder.capture(), torch.tensor(grad)
    oracle.step()
    ours.write(theirs)
    optimizer.load_state_dict(oracle.state_dict())
    step.replay()
    oracle.step()
    assert_close(ours, theirs.detach())
    assert optimizer.state_dict()["state"][0]["step"] == 2


@pytest.mark.parametrize("wrap", [np.asarray, gf.tensor, gf.nn.Parameter])
def test_an_assigned_weight_is_the_new_one_everywhere(wrap):
    layer, x = gf.nn.Linear(2, 1, bias=False), gf.tensor([1.0, 1.0])
    optimizer, y = gf.optim.Rprop(layer.parameters(), lr=1.0), layer(x, recorder=(recorder := gf.CommandRecorder()))
    graph = recorder.capture()
    layer.weight = wrap([[3.0, 4.0]])
    optimizer.step([[[1.0, 1.0]]])
    graph.replay()
    assert (y.item(), layer(x).item(), layer.state_dict()["weight"].tolist()) == (5, 5, [[2, 3]])
    layer.quantize("f16")
    for stale in (graph.replay, lambda: optimizer.step([[[1.0, 1.0]]])):
        with pytest.raises(gf.StateError, match="replaced"):
            stale()
    for replacement in (gf.weight([[1.0, 0.0]], "f16"), [[0.0, 1.0]]):
        layer(x, recorder=(recorder := gf.CommandRecorder()))
        graph, layer.weight = recorder.capture(), replacement
        with pytest.raises(gf.StateError, match="replaced"):
            graph.replay()


@pytest.mark.parametrize("how", ["write", "record", "replay"])
def test_an_input_that_changes_before_backward_is_an_error(how):
    layer, x, recorder = gf.nn.Linear(2, 1), gf.ones(2), gf.CommandRecorder()
    recorder.write(x, [5, 5])
    overwrite = recorder.capture()
    overwrite.replay()
    layer(x)
    if how == "record":
        with gf.CommandRecorder() as recorder:
            recorder.write(x, [2, 2])
    else:
        overwrite.replay() if how == "replay" else x.write([2, 2])
    with pytest.raises(gf.StateError, match="written after the forward pass"):
        layer.backward([1.0])


def test_a_layer_made_in_a_recording_is_not_drawn_again_by_its_replays():
    with gf.CommandRecorder() as recorder:
        layer = gf.nn.Linear(2, 2)
        assert recorder.get_stats().op_count == 0
        assert layer.weight.numpy().any()


def test_dropout_draws_anew_at_each_replay():
    layer, x = gf.nn.Dropout(0.25, key=gf.random.key(0)), gf.ones(2000)
    with gf.CommandRecorder() as recorder:
        y = layer(x)
        grad, graph = layer.backward(x), recorder.capture()
    masks = [graph.replay() or y.numpy() for _ in range(2)]
    assert np.array_equal(grad, masks[1]) and not np.array_equal(*masks)
    assert np.unique(masks).tolist() == pytest.approx([0, 4 / 3])
    assert np.mean(masks) == pytest.approx(1, abs=0.04)
    assert layer.eval()(x).numpy().min() == 1


def test_an_lstm_with_a_projection_is_pytorchs(rng):
    arguments = 5, 4, 2, True, False, 0.0, True, 2
    ours, theirs, lengths = gf.nn.LSTM(*arguments), torch.nn.LSTM(*arguments).double(), [2, 4, 3]
    ours.load_state_dict(theirs.state_dict())
    assert list(ours.state_dict()) == list(theirs.state_dict())
    x, h, c = inputs = [
        torch.tensor(rng.normal(size=shape), requires_grad=True) for shape in [(4, 3, 5), (4, 3, 2), (4, 3, 4)]
    ]
    packed, final = theirs(torch.nn.utils.rnn.pack_padded_sequence(x, lengths, enforce_sorted=False), (h, c))
    expected = [torch.nn.utils.rnn.pad_packed_sequence(packed)[0], *final]
    output, final = ours(x, (h, c), lengths)
    mixes = [torch.tensor(rng.normal(size=each.shape)) for each in expected]
    grad_x, grad_state = ours.backward(mixes[0], tuple(mixes[1:]))
    expected += torch.autograd.grad(expected, [*inputs, *theirs.parameters()], mixes)
    for got, wanted in zip([output, *final, grad_x, *grad_state, *ours.grads.values()], expected, strict=True):
        assert_close(got, wanted.detach())
