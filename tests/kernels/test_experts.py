import numpy as np
import pytest

import gpuffn as gf
from gpuffn.formats.table import FORMATS
from gpuffn.kernels.experts import Stack, choose_layout, record_experts, record_routing
from gpuffn.kernels.matmul import Epilogue, Norm
from gpuffn.kernels.problem import Problem
from gpuffn.kernels.stages import Stage
from tests.support import assert_close, oracles, set_family


def filled(rng, stack):
    """Its values."""
    blocks = oracles.random_blocks(rng, stack.dtype, stack.shape[0] * stack.shape[1], stack.shape[2])
    for index, buffer in enumerate(stack.buffers):
        own = blocks[index * stack.per_buffer * stack.shape[1] :]
        list(buffer.fill(lambda start, stop, own=own: own[start:stop], buffer.shape[0]))
    return oracles.gguf_values(blocks, stack.dtype, stack.shape[2]).reshape(stack.shape)


def assert_mixture(
    rng, device, tokens, count, chosen, width, hidden, dtypes, favourite=None, tolerance=1e-4, **arithmetic
):
    formats = [FORMATS[dtype] for dtype in dtypes]
    stacks = Stack.empty(device, formats[:2], (count, width, hidden)) + Stack.empty(
        device, formats[2:], (count, hidden, width)
    )
    gate, up, down = (filled(rng, stack) for stack in stacks)
    x, logits, weight = rng.normal(size=(tokens, hidden)), rng.normal(size=(tokens, count)), rng.normal(size=hidden) / 9
    biases, down_bias = rng.normal(size=(count, width, 2)), rng.normal(size=(count, hidden))
    if favourite is not None:
        logits[:, favourite] += 9
    expected = x.copy()
    for token, row in enumerate(x * oracles.inv_rms(x) * weight):
        for expert in np.argsort(-logits[token])[:chosen]:
            h = oracles.silu(gate[expert] @ row + biases[expert, :, 0]) * (up[expert] @ row + biases[expert, :, 1])
            expected[token] += (
                np.exp(logits[token, expert]) / np.exp(logits[token]).sum() * (down[expert] @ h + down_bias[expert])
            )

    x, logits, weight, biases, down_bias = (
        gf.tensor(each, device=device) for each in (x, logits, weight, biases, down_bias)
    )
    layout = choose_layout(device, Problem(tokens, width, hidden, dtypes, True, **arithmetic), count, chosen)
    with gf.CommandRecorder(device) as recorder:
        routing = record_routing(recorder, logits, chosen, renormalize=False)
        options = {"norm": Norm(weight, 1e-6), "gating": Epilogue(biases, "silu", gated=True), "down_bias": down_bias}
        output = record_experts(recorder, x, routing, stacks, layout, **options, residual=x)
    assert_close(output, expected, tolerance)
    return stacks, layout


@pytest.mark.parametrize(
    ("tokens", "count", "is_sorted"), [(1, 7, False), (3, 37, False), (9, 7, True), (131, 7, True)]
)
def test_ragged_sizes(tokens, count, is_sorted, schedules, rng, device):
    _, layout = assert_mixture(rng, device, tokens, count, 3, 67, 77, ("q4_0", "q4_0", "f16"), favourite=count - 2)
    assert (layout.tile_size > 1) == is_sorted


@pytest.mark.parametrize(
    ("stage", "tokens", "activations", "tolerance"),
    [(Stage.PROMPT, 1, "int8", 2e-2), (Stage.PROMPT, 41, "int8", 2e-2), (Stage.ANSWER, 41, "int16", 1e-4)],
)
def test_in_integers(stage, tokens, activations, tolerance, rng, device, monkeypatch):
    if device.capabilities.workgroup_bytes < 32 << 10:
        pytest.skip("the schedules in integers need 32 KiB of workgroup memory")
    set_family(monkeypatch, device, "amd", packed_dot=True)
    monkeypatch.setattr("gpuffn.kernels.problem._LARGE", 0)
    options = {"precision": "fast", "stage": stage, "favourite": 5, "tolerance": tolerance}
    _, layout = assert_mixture(rng, device, tokens, 7, 3, 67, 615, ("q4_k", "q4_k", "q6_k"), **options)
    assert (layout.gate_up.activations, layout.down.activations) == (activations, activations)


@pytest.mark.parametrize("tokens", [1, 9])
@pytest.mark.parametrize(("width", "hidden", "per_buffer"), [(67, 192, 2), (259, 192, 1)])
def test_stacks_and_single_experts_over_the_binding_limit(tokens, width, hidden, per_buffer, rng, small_device):
    (gate, *_), _ = assert_mixture(rng, small_device, tokens, 5, 2, width, hidden, ("q8_0", "f16", "f16"))
    assert gate.per_buffer == per_buffer


def test_ties_go_to_the_lower_expert_and_nan_spreads_to_its_token_alone(schedules):
    logits = np.zeros((3, 300))
    logits[1, [299, 130]], logits[2, 7] = (2, 1), np.nan
    with gf.CommandRecorder() as recorder:
        routing = record_routing(recorder, gf.tensor(logits), 3)
    assert routing.choices.numpy()[:, 0].tolist() == [0, 1, 2, 299, 130, 0, 7, 0, 1]
    assert_close(routing.weights.numpy()[:2], [[1 / 3] * 3, np.exp([2, 1, 0]) / np.exp([2, 1, 0]).sum()])
    assert np.isnan(routing.weights.numpy()[2]).all()
