"""What the back end does around the ops: fusing, weights, shapes and errors."""

import copy
import gc

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import gpuffn as gf
from gpuffn.torch import compiled
from tests.support import relative_error
from tests.support.compiling import assert_compiles, assert_same
from tests.support.tiny_models import randomized, tiny_config


def compile(model, **options):
    return torch.compile(model, backend="gpuffn", **options)


@pytest.mark.parametrize(("name", "dtype"), [("llama", torch.bfloat16), ("gemma3", torch.float32)])
def test_each_mlp_is_one_fused_ffn_with_its_norm(name, dtype, captured):
    model = randomized(transformers.AutoModelForCausalLM.from_config(tiny_config(name, num_hidden_layers=2))).to(dtype)
    ids = torch.randint(256, (2, 3))
    with torch.no_grad():
        expected = copy.deepcopy(model).float()(ids).logits.to(dtype)
        assert_same(compile(model, fullgraph=True)(ids).logits, expected, 1e-4 if dtype == torch.float32 else 1e-2)
    (labels,) = captured
    assert (labels["fused_ffn"], labels["attention"]) == (2, 2)
    assert labels["rmsnorm"] == (0 if name == "llama" else 8)  # Gemma's other norms come before no product.


def test_a_batch_norm_is_folded_and_follows_its_statistics(captured):
    model = nn.Sequential(nn.Conv2d(3, 5, 3), nn.BatchNorm2d(5)).eval()
    fast, x = compile(model), torch.randn(2, 3, 8, 8)
    for _ in range(2):
        for values in model[1].state_dict().values():
            values.copy_(torch.rand(values.shape) + 0.5)
        assert_same(fast(x), model(x))
    assert [labels.total() for labels in captured] == [1, 1]


CHANGES = {
    "in place": lambda layer: layer.weight.mul_(2),
    "a state dict": lambda layer: layer.load_state_dict(nn.Linear(70, 70).state_dict()),
    "new data": lambda layer: setattr(layer.weight, "data", torch.randn(70, 70)),
    "a new parameter": lambda layer: setattr(layer, "bias", nn.Parameter(torch.randn(70))),
    "one value through data": lambda layer: layer.weight.data[3, 5].fill_(9),
    "NumPy": lambda layer: layer.bias.detach().numpy().fill(3),
    "memory that PyTorch does not own": lambda layer: setattr(
        layer.weight, "data", torch.from_numpy(np.eye(70, dtype="f"))
    ),
    "that memory through data": lambda layer: layer.weight.data.add_(1),
}


def test_weights_are_uploaded_once_and_followed(captured, monkeypatch):
    layer, x = nn.Linear(70, 70), torch.randn(3, 70)
    fast = compile(layer)
    with torch.no_grad():
        for name, change in CHANGES.items():
            change(layer)
            for _ in range(2):
                assert relative_error(fast(x), layer(x)) < 1e-4, name
        assert len(captured) == len(CHANGES)
        monkeypatch.setattr("gpuffn.torch.weights.weight", None)
        assert_same(fast(x[:2]), layer(x[:2]))


@torch.inference_mode()
def test_weights_that_share_their_memory_are_all_followed():
    memory, x = torch.randn(2, 70, 70), torch.randn(3, 70)
    layers = [nn.Linear(70, 70) for _ in range(3)]
    for layer, values in zip(layers, [memory[0], memory[0], memory[1]], strict=True):
        layer.weight.data = values
    fast = [compile(layer) for layer in layers]
    for value in (50, -50):
        for ours, layer in zip(fast, layers, strict=True):
            assert_same(ours(x), layer(x))
        memory[:, 0, 1] = value


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = nn.Buffer(torch.zeros(1))

    def forward(self, x):
        self.calls.add_(1)
        return x * self.calls


def test_a_buffer_that_the_model_changes_is_recorded_once(captured):
    fast = compile(Counter())
    assert [fast(torch.ones(1)).item() for _ in range(3)] == [1, 2, 3]
    assert len(captured) == 1


def test_models_of_one_class_are_kept_apart_and_freed(device):
    x = torch.randn(2, 256)
    gc.collect()
    before = device.allocated_bytes
    layers = [nn.Sequential(nn.Linear(256, 512)) for _ in range(2)]
    for layer in layers * 2:
        assert_same(compile(layer)(x), layer(x))
    assert device.allocated_bytes - before > 2**20
    del layers, layer
    gc.collect()
    assert device.allocated_bytes - before < 2**18


def test_quantizing_and_a_tied_table(device):
    model = nn.Sequential(nn.Embedding(500, 256), nn.Linear(256, 500, bias=False))
    model[1].weight = model[0].weight
    gc.collect()
    before, ids = device.allocated_bytes, torch.tensor([3, 499])
    error = relative_error(compile(model, options={"quantize": "q8_0"})(ids).detach(), model(ids).detach())
    assert 1e-4 < error < 1e-2
    assert device.allocated_bytes - before < 0.4 * model[0].weight.nbytes
    with pytest.raises(Exception, match="options must be among device, quantize, precision, got bits"):
        compile(model, options={"bits": 4})(ids)


@pytest.mark.large
def test_a_thousand_shapes_hold_flat_memory(device, captured):
    layer = nn.Linear(8, 8)
    fast, sizes = compile(lambda x: layer(x).reshape(x.shape[0] * 2, -1) + x.shape[1]), []
    shapes = [(2 + index % 50, 2 + index // 50) for index in np.random.default_rng(0).permutation(1000)]
    with torch.no_grad():
        for rows, columns in shapes:
            x = torch.randn(rows, columns, 8)
            assert relative_error(fast(x), layer(x).reshape(2 * rows, -1) + columns) < 1e-5
            sizes.append(device.allocated_bytes)
        count = len(captured)
        for rows, columns in shapes[-compiled.MOST_CAPTURES :]:
            fast(torch.randn(rows, columns, 8))
    assert len(captured) == count
    assert max(sizes[500:]) < max(sizes[:500]) + 2**18


def test_changed_inputs_and_the_layout_of_results():
    def step(x, total):
        total += x.sum()
        return (x * 2).T, x[0]

    x, total = torch.randn(3, 4), torch.zeros(())
    for count in (1, 2):
        doubled, row = compile(step)(x, total)
        assert_same(total, count * x.sum())
    assert doubled.stride() == (1, 4)
    assert row.data_ptr() == x.data_ptr()


@pytest.mark.parametrize(
    ("function", "value", "error", "words"),
    [
        (lambda i: i + 1, 2**31, gf.ArgumentError, "integers have 32 bits"),
        (lambda i: i * i, 2**16, gf.NumericalError, "does not fit"),
        (lambda i: (i * 1e6).long(), 5000, gf.NumericalError, "does not fit"),
        (lambda i: i.expand(4).sum(), 2**30, gf.NumericalError, "32 bits"),
        (lambda i: nn.functional.embedding(i, torch.ones(5, 3)), 5, gf.IndexingError, "outside an axis of 5"),
    ],
)
def test_an_integer_that_does_not_fit_is_an_error(function, value, error, words):
    fast = compile(function)
    assert_same(fast(torch.tensor([2])), function(torch.tensor([2])))
    with pytest.raises(error, match=words):
        fast(torch.tensor([value]))


def test_there_is_no_backward_pass():
    result = compile(nn.Linear(4, 4))(torch.ones(4))
    result += 1
    with pytest.raises(gf.UnsupportedError, match="for inference"):
        result.sum().backward()


class Spectrum(nn.Module):
    def forward(self, x):
        return torch.fft.rfft(x).abs()


@pytest.mark.parametrize(
    ("layer", "words"),
    [
        (Spectrum(), r"aten\._fft_r2c.* in the module \S*1\S* \(Spectrum\)"),
        (nn.Dropout(), r"\(Dropout\).*model\.eval\(\)"),
        (nn.Conv3d(2, 2, 1), r"aten\.convolution.*\(Conv3d\): only convolutions over one or two axes"),
        (nn.MaxPool2d(2, return_indices=True), "max_pool2d_with_indices"),
    ],
)
def test_what_we_lack_is_named(layer, words):
    with pytest.raises(gf.UnsupportedError, match=words):
        compile(nn.Sequential(nn.ReLU(), layer))(torch.ones(2, 4, 4, 4))


def test_results_have_the_dtypes_of_autocast():
    layer = nn.Linear(16, 8)
    with torch.autocast("cpu", torch.bfloat16):
        assert_compiles(
            lambda x: [layer(x), nn.functional.scaled_dot_product_attention(x, x, x)],
            torch.randn(1, 2, 5, 16),
            tolerance=2e-2,
        )


def test_arithmetic_in_float64_is_refused():
    with pytest.raises(gf.UnsupportedError, match="no float64"):
        compile(lambda x: (x.double() + 1e9 - 1e9).float())(torch.ones(3))


def test_what_pytorch_runs_itself_is_said():
    def positive(x):
        y = x * 2
        return y[y > 0] + 1

    with pytest.warns(UserWarning, match="runs it itself, on the CPU"):
        assert_same(compile(positive)(torch.tensor([1.0, -1.0])), torch.tensor([3.0]))
    with pytest.raises(gf.UnsupportedError, match="no float64"):
        assert_compiles(torch.exp, torch.ones(2).double())
