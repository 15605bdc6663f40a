"""Ops check their shaders on a new adapter, and fused ops fall apart where a gradient needs that."""

import numpy as np
import pytest

import gpuffn as gf
from gpuffn.runtime import shaders
from gpuffn.verify import families, proof
from gpuffn.verify.use import FamilyUse
from tests.support import assert_close, set_family

RNG = np.random.default_rng(0)


@pytest.fixture
def new_device(tmp_path, monkeypatch):
    monkeypatch.delenv("GPUFFN_VERIFY")
    monkeypatch.setenv("GPUFFN_CACHE_DIR", str(tmp_path))
    return gf.Device()


def plant(monkeypatch, old, new):
    compose = shaders.compose
    monkeypatch.setattr(shaders, "compose", lambda *arguments: compose(*arguments).replace(old, new))


def verdicts(device):
    return {name: fault for name, fault in device.adapter_cache.read("checks").items() if name != "shaders"}


def test_a_wrong_shader_is_caught_in_a_users_layer(new_device, monkeypatch):
    plant(monkeypatch, "output_store(at, value);", "output_store(at, 0.0);")
    with pytest.raises(gf.DeviceError, match=r"cannot be trusted: .* product"):
        gf.nn.Linear(8, 4, device=new_device)(np.ones((1, 8)))


@pytest.mark.parametrize("family", ["software", "amd"])
def test_a_right_adapter_passes_inside_a_recorder_and_a_tape(family, new_device, monkeypatch):
    set_family(monkeypatch, new_device, family)
    table = gf.tensor(RNG.normal(size=(5, 8)), device=new_device)
    packed = gf.weight(RNG.normal(size=(8, 8)), "f16", device=new_device)

    def loss():
        x = gf.rms_norm(gf.embedding([1, 2, 1], table), table[0])
        x = gf.layer_norm(gf.linear(gf.linear(x, packed), table), None)[:, :4]
        return gf.attention(gf.rope(x, [0, 1, 2]), x, x).sum()

    with gf.CommandRecorder(new_device) as recorder:
        gf.value_and_grad(loss, [table])
        assert "product" not in recorder.get_stats().op_label_counts
    found = verdicts(new_device)
    assert set(found.values()) == {""}
    for words in ("plain", "transposed", "RMSNorm backward", "LayerNorm backward", "RoPE", "grad_keys", "adding to"):
        assert any(words in name for name in found), words


@pytest.mark.parametrize("family", ["software", "amd"])
def test_each_family_of_kernels_gives_its_known_answer(family, device, monkeypatch):
    set_family(monkeypatch, device, family)
    for use in [*vars(families).values(), families.RECURRENCE["lstm"]]:
        if isinstance(use, FamilyUse):
            assert use.check(device).error < 1e-4, use.name


def test_a_wrong_tensor_op_is_caught(new_device, monkeypatch):
    plant(monkeypatch, "return shifted_exponential(x, 0);", "return shifted_exponential(x, 1);")
    with pytest.raises(gf.DeviceError, match=r"cannot be trusted: .* elementwise"):
        gf.exp(gf.tensor([1.0], device=new_device))


@pytest.mark.parametrize("kind", [gf.optim.AdamW, gf.optim.SGD, gf.optim.Rprop])
def test_an_optimizer_is_checked_as_it_is_made(kind, new_device):
    kind([gf.zeros(3, device=new_device)], lr=0.5)
    (verdict,) = verdicts(new_device).items()
    assert verdict[0].startswith(f"{kind.__name__};")
    assert verdict[1] == ""


def test_no_plainer_schedule_hides_a_wrong_one_from_the_doctor(new_device, monkeypatch):
    set_family(monkeypatch, new_device, "amd")
    plant(monkeypatch, "low0 = multiply_add(low, x0, low0);", "")
    values = RNG.normal(size=(32, 32))

    def product():
        return gf.linear(values, gf.weight(values, device=new_device)).numpy()

    assert not np.allclose(proof.as_a_check(new_device, product), values @ values.T, atol=1e-3)
    with pytest.warns(UserWarning, match="A slower schedule is used"):
        assert_close(product(), values @ values.T)


def test_changing_shapes_share_their_verdicts(new_device, monkeypatch):
    monkeypatch.setattr(proof, "_MOST_USES", 8)
    set_family(monkeypatch, new_device, "software")
    for width in range(1, 40):
        ones = gf.tensor(np.ones(width), device=new_device)
        gf.rms_norm(ones, ones)
    assert len(verdicts(new_device)) == 2
    assert len(proof.uses_on(new_device)) <= 8


def labels_and_grads(function, tensors):
    with gf.CommandRecorder() as recorder:
        _, grads = gf.value_and_grad(lambda: (function() ** 2).sum(), tensors)
        labels = recorder.get_stats().op_label_counts
    return labels, [grad.numpy() for grad in grads]


def assert_slopes(grads, reference, arrays):
    """Against a central difference in float64."""
    for index, grad in enumerate(grads):
        nudge = RNG.normal(size=grad.shape) + grad
        ends = []
        for step in (1e-7, -1e-7):
            moved = [*arrays[:index], arrays[index] + step * nudge, *arrays[index + 1 :]]
            ends.append(np.sum(reference(*moved) ** 2))
        assert_close(np.sum(grad * nudge), (ends[0] - ends[1]) / 2e-7, 1e-3)


def normed(x):
    return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + 1e-6)


def silu(x):
    return x / (1 + np.exp(-x))


def test_a_fused_linear_takes_its_product_once():
    arrays = [RNG.normal(size=shape) for shape in [(3, 8), (4, 8), (4,), (3, 4)]]
    x, weight, bias, other = tensors = [gf.tensor(each) for each in arrays]
    buffer = gf.zeros((3, 4))
    options = {"norm": gf.nn.RMSNorm(8, 1e-6), "activation": "silu", "multiplier": other, "softcap": 3.0}

    def reference(x, weight, bias, other):
        return 3 * np.tanh(silu(normed(x) @ weight.T + bias) * other / 3)

    labels, grads = labels_and_grads(lambda: gf.linear(x, weight, bias, **options, output_buffer=buffer), tensors)
    assert labels["linear"] == 1
    assert_close(buffer.numpy(), reference(*arrays), 1e-5)
    assert_slopes(grads, reference, arrays)


@pytest.mark.parametrize("wrap", [lambda function: function, gf.checkpoint], ids=["fused", "checkpoint"])
def test_the_biases_of_a_fused_ffn(wrap):
    arrays = [RNG.normal(size=shape) for shape in [(3, 8), (4, 8), (4, 8), (3, 4, 2)]]
    x, gate, up, bias = tensors = [gf.tensor(each) for each in arrays]

    def reference(x, gate, up, bias):
        return silu(x @ gate.T + bias[..., 0]) * (x @ up.T + bias[..., 1])

    assert_close(gf.fused_ffn(x, gate, up, bias=bias).numpy(), reference(*arrays), 1e-5)
    labels, grads = labels_and_grads(wrap(lambda: gf.fused_ffn(x, gate, up, bias=bias)), tensors)
    assert [labels[name] for name in ("fused_ffn", "gate", "up")] == [1, 1, 1]
    assert_slopes(grads, reference, arrays)


def test_the_residual_and_the_scales():
    arrays = [RNG.normal(size=shape) for shape in [(5, 8), (8,), (2, 8)]]
    table, weight, residual = tensors = [gf.tensor(each) for each in arrays]

    def ours():
        return gf.rms_norm(gf.embedding([4, 1], table, scale=3.0) + 1, weight, residual=residual, scale=0.5)

    def reference(table, weight, residual):
        return (normed(3 * table[[4, 1]] + 1) * weight + residual) / 2

    assert_close(ours().numpy(), reference(*arrays), 1e-5)
    assert_slopes(labels_and_grads(ours, tensors)[1], reference, arrays)
    assert_close(gf.embedding([4, 1], gf.weight(arrays[0]), scale=3.0).numpy(), 3 * arrays[0][[4, 1]], 1e-6)


def test_a_layer_norm_cannot_be_fused():
    norm = gf.nn.LayerNorm(8, bias=False)
    for call in (gf.linear, lambda x, weight, norm: gf.fused_ffn(x, weight, weight, norm=norm)):
        with pytest.raises(gf.ArgumentTypeError, match=r"norm must be an nn\.RMSNorm, got LayerNorm"):
            call(gf.ones((1, 8)), gf.ones((4, 8)), norm=norm)
