"""The layers that language models are made of, as a user calls them with no engine."""

import copy

import numpy as np
import pytest
import torch
from torch.nn import functional

import gpuffn as gf
from gpuffn import nn
from tests.support import assert_close

LENGTHS = [19, 1, 7]


def double(values):
    return torch.tensor(np.asarray(values), dtype=torch.float64, requires_grad=True)


def turned(x, size, base):
    angles = torch.arange(len(x))[:, None, None] * base ** (-torch.arange(0, size, 2, dtype=torch.float64) / size)
    low, high = x[..., : size // 2], x[..., size // 2 : size]
    return torch.cat(
        [low * angles.cos() - high * angles.sin(), high * angles.cos() + low * angles.sin(), x[..., size:]], -1
    )


def attended(layer, qkv, distance_bias=None, sinks=None):
    """One sequence, in float64."""
    heads, tokens = layer.heads, len(qkv)
    q, k, v = qkv.reshape(tokens, -1, heads.size).split([heads.count, heads.kv_count, heads.kv_count], 1)
    if layer.norm_eps:
        weights = torch.tensor(layer.norm_weights.numpy()).double()
        q, k = (functional.rms_norm(x, [heads.size], weights[row], layer.norm_eps) for row, x in enumerate([q, k]))
    if layer.has_rope:
        q, k = turned(q, layer.rope.size, 100.0), turned(k, layer.rope.size, 100.0)
    k, v = (x.repeat_interleave(heads.count // heads.kv_count, 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * heads.scale
    ahead = torch.arange(tokens) - torch.arange(tokens)[:, None]
    if distance_bias is not None:
        scores = scores + torch.tensor(distance_bias)[:, ahead + distance_bias.shape[1] // 2]
    scores = scores.masked_fill(((ahead > 0) & heads.causal) | (ahead.abs() >= (heads.window or tokens)), -torch.inf)
    if layer.sinks is not None:
        sinks = double(layer.sinks.numpy()) if sinks is None else sinks
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, tokens, 1)], -1)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., :tokens], v).flatten(1)


def attention_layer(rng, plain):
    if plain:
        return nn.PagedAttention(nn.Heads(3, 3, 12, 0.3))
    layer = nn.PagedAttention(nn.Heads(4, 2, 12, 0.3, window=9), nn.RoPE(8, 100.0), norm_eps=1e-5, sinks=True)
    layer.norm_weights = np.concatenate([rng.normal(1, 0.2, (2, 12)), np.ones((1, 12))])
    layer.sinks = rng.normal(1, 1, 4)
    return layer


def inputs_for(layer, rng):
    width = (layer.heads.count + 2 * layer.heads.kv_count) * layer.heads.size
    return [rng.standard_normal((length, width), np.float32) for length in LENGTHS]


@pytest.mark.parametrize("plain", [True, False])
def test_attention_over_a_cache_in_two_steps(plain, rng):
    layer = attention_layer(rng, plain).eval()
    sequences, cache, cuts = inputs_for(layer, rng), nn.Cache(layer, 40), [18, 0, 6]
    expected = [attended(layer, double(each)).detach().numpy() for each in sequences]
    for starts, stops in [([0, 0, 0], cuts), (cuts, LENGTHS)]:
        taken = list(map(slice, starts, stops))
        batch = nn.PagedBatch.of(cache, [[5] * (each.stop - each.start) for each in taken], starts)
        rows, wanted = (
            np.concatenate([x[own] for x, own in zip(xs, taken, strict=True)]) for xs in (sequences, expected)
        )
        assert_close(layer(rows, batch), wanted, 2e-3)
    assert batch.positions.numpy().tolist() == cuts
    with pytest.raises(gf.ArgumentError, match="context of 40"):
        nn.PagedBatch.of(cache, [[1, 2]], [39])
    with pytest.raises(gf.ArgumentError, match="qkv must have shape"):
        layer(rows[:2], batch)
    with pytest.raises(gf.StateError, match="called on this batch already"):
        layer(rows, batch)
    with pytest.raises(gf.ArgumentError, match="its 19 tokens in the cache end, got 20"):
        nn.PagedBatch.of(cache, [[1]], [20])


def test_a_graph_refuses_to_run_on_a_cache_that_has_grown(rng):
    layer = attention_layer(rng, plain=True).eval()
    cache = nn.Cache(layer, 16)
    batch, qkv = nn.PagedBatch.of(cache, [[1]]), gf.ones((1, 108))
    with gf.CommandRecorder() as recorder:
        layer(qkv, batch)
        graph = recorder.capture()
    graph.replay()
    nn.PagedBatch.of(cache, [[1], [2]])
    with pytest.raises(gf.StateError):
        graph.replay()


def test_quantizing_leaves_small_and_trained_parameters():
    layers = nn.Sequential(
        nn.PagedAttention(nn.Heads(1, 1, 32, 1.0), norm_eps=1e-6),
        nn.DeltaRule(1, 1, 4, 4),
        nn.Experts(32, 32, 2, 1, bias=True, scales=True),
        nn.LoRA(nn.Linear(32, 32, bias=False)),
    )
    names = ["0.norm_weights", "1.conv1d", "1.rates", "2.router.weight", "3.lora_A", "3.lora_B"]
    assert [name for name, _ in layers.quantize("q8_0").named_parameters()] == names
    assert layers[2].backward(layers[2](gf.ones((3, 32)))).shape == (3, 32)


def test_packed_attention_and_its_gradient(rng, schedules):
    layer = attention_layer(rng, plain=False)
    sequences = inputs_for(layer, rng)
    theirs = [double(each) for each in sequences]
    sinks = double(layer.sinks.numpy())
    expected = torch.cat([attended(layer, each, sinks=sinks) for each in theirs])
    grad = rng.standard_normal(expected.shape)
    expected.backward(torch.tensor(grad))
    qkv, batch = gf.tensor(np.concatenate(sequences)), nn.PackedBatch.of([[0] * each for each in LENGTHS])
    (_, output), (found, of_sinks) = gf.value_and_grad(
        lambda: (((y := layer(qkv, batch)) * grad).sum(), y), [qkv, layer.sinks], has_aux=True
    )
    assert_close(output, expected.detach())
    assert_close(found, torch.cat([each.grad for each in theirs]))
    assert_close(of_sinks, sinks.grad)


def test_a_bias_by_distance(rng, schedules):
    layer = nn.PagedAttention(nn.Heads(3, 3, 12, 0.3, causal=False)).eval()
    sequences, bias = inputs_for(layer, rng), rng.standard_normal((2 * sum(LENGTHS) - 1, 3), np.float32)
    batch = nn.PackedBatch.of([[0] * each for each in LENGTHS])
    expected = torch.cat([attended(layer, double(each), bias.T) for each in sequences])
    assert_close(layer(np.concatenate(sequences), batch, distance_bias=gf.tensor(bias).T), expected.detach())


def test_the_ids_of_a_step_include_those_that_were_drawn():
    cache = nn.Cache(nn.PagedAttention(nn.Heads(1, 1, 4, 1.0)), 8)
    given = nn.PagedBatch.of(cache, [[7, 2**31 + 1, 0, 2**31]])
    batch = nn.PagedBatch(given.given_ids, given.places, cache, gf.tensor([30, 31], "u32"))
    assert batch.ids.numpy().tolist() == [7, 31, 0, 30]


def test_the_delta_rule_in_two_steps(rng):
    layer = nn.DeltaRule(1, 2, 8, 4, taps=3).eval()
    layer.rates = [[-0.5, -2.0], [0.3, -0.2]]
    rows, cache = rng.standard_normal((9, layer.channels + 4), np.float32), nn.Cache(layer, 16)
    found = [
        layer(rows[:5], nn.PagedBatch.of(cache, [[0] * 5])),
        layer(rows[5:], nn.PagedBatch.of(cache, [[0] * 4], [5])),
    ]
    x, taps = torch.tensor(rows).double(), torch.tensor(layer.conv1d.numpy()).double()
    mixed = functional.silu(functional.conv1d(x[:, :24].T, taps[:, None], padding=2, groups=24)[:, :9].T)
    q, k, v = functional.normalize(mixed[:, :8]), functional.normalize(mixed[:, 8:16]), mixed[:, 16:].reshape(9, 2, 4)
    decays = (torch.tensor([-0.5, -2.0]) * functional.softplus(x[:, 26:] + torch.tensor([0.3, -0.2]))).exp()
    state, expected = torch.zeros(2, 8, 4).double(), []
    for token in range(9):
        state = state * decays[token, :, None, None]
        state = state + k[token, :, None] * ((v[token] - k[token] @ state) * x[token, 24:26, None].sigmoid())[:, None]
        expected.append(q[token] @ state * 8**-0.5)
    assert_close(gf.concat(found), torch.stack(expected), 1e-3)


@pytest.mark.parametrize("norm", [nn.RMSNorm, nn.LayerNorm])
def test_a_lora_in_an_ffn_and_its_gradients(norm, rng):
    ffn, norm = nn.FFN(32, 40).quantize("q8_0"), norm(32, 1e-5)
    weights = {name: torch.tensor(each).double() for name, each in ffn.state_dict().items()}
    lora = ffn.gate_proj = nn.LoRA(ffn.gate_proj, rank=3, alpha=5)
    lora.lora_B = rng.standard_normal((40, 3))
    x = gf.tensor(rng.standard_normal((2, 5, 32)), "f32")
    loss, grads = gf.value_and_grad(lambda: (ffn(x, norm=norm, residual=x) ** 2).sum(), [x, *ffn.parameters()])
    their_x, a, b = theirs = [double(each.numpy()) for each in (x, lora.lora_A, lora.lora_B)]
    normed = (functional.rms_norm if isinstance(norm, nn.RMSNorm) else functional.layer_norm)(their_x, [32], eps=1e-5)
    gate = functional.silu(normed @ (weights["gate_proj.weight"] + b @ a * 5 / 3).T)
    expected = ((gate * (normed @ weights["up_proj.weight"].T) @ weights["down_proj.weight"].T + their_x) ** 2).sum()
    expected.backward()
    assert_close(loss, expected.detach())
    for found, each in zip(grads, theirs, strict=True):
        assert_close(found, each.grad)


def test_experts_as_a_layer(rng):
    layer = nn.Experts(32, 64, 5, 2).eval()
    state = {name: rng.standard_normal(each.shape, np.float32) / 4 for name, each in layer.state_dict().items()}
    layer.load_state_dict(state)
    x = rng.standard_normal((7, 32), np.float32)
    gate, up, down, router = (
        torch.tensor(state[name]) for name in ("gate_proj", "up_proj", "down_proj", "router.weight")
    )
    scores, chosen = (torch.tensor(x) @ router.T).topk(2)
    column = torch.tensor(x)[:, None, :, None]
    results = down[chosen] @ (functional.silu(gate[chosen] @ column) * (up[chosen] @ column))
    expected = (results[..., 0] * scores.softmax(-1)[..., None]).sum(1)
    assert_close(layer(x), expected)
    packed = copy.deepcopy(layer).quantize("f16")
    assert (packed.up_proj.dtype, layer.up_proj.dtype) == ("f16", "f32")
    assert_close(packed(x), expected, 3e-3)
