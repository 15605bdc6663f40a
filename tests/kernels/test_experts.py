import numpy as np
import pytest

import gpuffn as gf
from gpuffn.formats.table import FORMATS
from gpuffn.kernels.experts import Stack
from gpuffn.kernels.experts_forward import Mixture, choose_layout, record_experts
from gpuffn.kernels.experts_routing import record_routing
from gpuffn.kernels.matmul import Epilogue, Norm
from gpuffn.kernels.problem import Problem
from gpuffn.kernels.stages import Stage
from gpuffn.ops.experts import ExpertWeights, mixture_of_experts, stacks_of, values_of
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
        gating = Epilogue(biases, "silu", gated=True)
        mixture = Mixture(*stacks, chosen, gating, renormalize=False, norm=Norm(weight, 1e-6), down_bias=down_bias)
        output = record_experts(recorder, x, logits, mixture, layout, residual=x)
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


def random_weights(rng, device, count, width, hidden, dtypes=("q8_0", "f16")):
    gate, up = stacks_of(rng.normal(size=(2, count, width, hidden)) / hidden**0.5, dtypes[0], device)
    (down,) = stacks_of([rng.normal(size=(count, hidden, width)) / width**0.5], dtypes[1], device)
    return ExpertWeights(gate, up, down)


def test_values_come_back_from_stacks_of_several_buffers(rng, small_device):
    arrays = rng.normal(size=(2, 5, 67, 191)).astype(np.float16)
    for stack, array in zip(stacks_of(arrays, "f16", small_device), arrays, strict=True):
        assert len(stack.buffers) > 1
        assert np.array_equal(values_of(stack), array)


def test_the_op_cuts_up_tokens_that_are_past_a_binding(rng, small_device):
    weights = random_weights(rng, small_device, 5, 35, 70)
    tokens = small_device.span_bytes // (4 * 70) + 3
    x = rng.normal(size=(tokens, 70))
    logits = rng.normal(size=(tokens, 5))
    gate, up, down = (values_of(stack) for stack in weights[:3])
    expected = np.zeros_like(x)
    for token, expert in enumerate(logits.argmax(1)):
        expected[token] = down[expert] @ (oracles.silu(gate[expert] @ x[token]) * (up[expert] @ x[token]))
    assert_close(mixture_of_experts(gf.tensor(x, device=small_device), logits, weights, chosen=1), expected)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"x": np.zeros((2, 9))}, r"x must have shape \[tokens, 32\]"),
        ({"logits": np.zeros((2, 4))}, "logits must have shape"),
        ({"chosen": 4}, "chosen must be"),
        ({"activation": "relu"}, "activation must be"),
        ({"clamped_swiglu": 7.0}, "must be a pair"),
        ({"clamped_swiglu": (1.7, 0)}, "limit must be"),
        ({"shared": (np.zeros((2, 32)), np.zeros(3))}, "shared's gate must have shape"),
        ({"residual": np.zeros(32)}, "residual must have shape"),
        ({"norm": 1e-6}, "norm must be an RMSNorm"),
        ({"weights": ()}, "weights must be ExpertWeights"),
    ],
)
def test_bad_operands_are_named(change, words, rng, device):
    good = {"x": np.zeros((2, 32)), "logits": np.zeros((2, 3)), "weights": random_weights(rng, device, 3, 8, 32)}
    with pytest.raises((gf.ArgumentError, gf.ArgumentTypeError), match=words):
        mixture_of_experts(**good | {"chosen": 2} | change)
