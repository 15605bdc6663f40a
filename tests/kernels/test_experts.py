from types import SimpleNamespace

import numpy as np
import pytest
import torch

import gpuffn as gf
from gpuffn.formats.table import FORMATS
from gpuffn.kernels.experts import Stack
from gpuffn.kernels.experts_forward import Mixture, choose_layout, record_experts
from gpuffn.kernels.experts_routing import record_routing
from gpuffn.kernels.matmul import Epilogue, Norm
from gpuffn.kernels.problem import Problem
from gpuffn.kernels.stages import Stage
from gpuffn.ops.experts import ExpertWeights, mixture_of_experts
from gpuffn.ops.stacks import stacks_of, values_of
from gpuffn.verify import references
from gpuffn.verify.case import WrongResultError
from gpuffn.verify.experts import ExpertsBackwardUse, ExpertsUse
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
        ({"norm": 1e-6}, "norm must be an nn.RMSNorm"),
        ({"weights": ()}, "weights must be ExpertWeights"),
    ],
)
def test_bad_operands_are_named(change, words, rng, device):
    good = {"x": np.zeros((2, 32)), "logits": np.zeros((2, 3)), "weights": random_weights(rng, device, 3, 8, 32)}
    with pytest.raises((gf.ArgumentError, gf.ArgumentTypeError), match=words):
        mixture_of_experts(**good | {"chosen": 2} | change)


TORCH_ACTIVATIONS = {
    "silu": torch.nn.functional.silu,
    "gelu": lambda x: torch.nn.functional.gelu(x, approximate="tanh"),
    "gelu_erf": torch.nn.functional.gelu,
    "sigmoid": torch.sigmoid,
}


def torch_mixture(given, frozen, chosen, renormalize=True, activation="silu", clamped_swiglu=None, scale=1.0):
    """Every expert runs on every token, and those that were not chosen get a weight of zero."""
    x, logits = given["x"], given["logits"]
    if "norm" in given:
        x = torch.nn.functional.rms_norm(x, x.shape[1:], given["norm"], 1e-5)
    gate = x @ frozen["gate"].mT
    up = x @ frozen["up"].mT
    if "gate_up_bias" in frozen:
        gate = gate + frozen["gate_up_bias"][:, None, :, 0]
        up = up + frozen["gate_up_bias"][:, None, :, 1]
    if clamped_swiglu:
        alpha, limit = clamped_swiglu
        gate = gate.clamp(max=limit)
        gated = gate * torch.sigmoid(alpha * gate) * (up.clamp(-limit, limit) + 1)
    else:
        gated = TORCH_ACTIVATIONS[activation](gate) * up
    results = gated @ frozen["down"].mT
    if "down_bias" in frozen:
        results = results + frozen["down_bias"][:, None]
    best, indices = logits.softmax(-1).topk(chosen)
    if renormalize:
        best = best / best.sum(-1, keepdim=True)
    weights = torch.zeros_like(logits).scatter(1, indices, best) * frozen.get("scales", 1)
    total = (weights.T[..., None] * results).sum(0)
    if "shared_output" in given:
        total = total + given["shared_gate"][:, None] * given["shared_output"]
    return scale * total + given.get("residual", 0)


class GradientCase:
    """A mixture on random operands. `extras` names the optional ones that it has."""

    def __init__(self, rng, device, tokens, count, width, hidden, dtypes, extras=(), precision="exact", **options):
        self.rng = rng
        self.precision = precision
        self.options = options
        shapes = {"x": (tokens, hidden), "logits": (tokens, count)}
        optional = {"norm": hidden, "shared_output": (tokens, hidden), "shared_gate": tokens}
        optional |= {"residual": (tokens, hidden)}
        shapes |= {name: shape for name, shape in optional.items() if name in extras}
        self.given = {name: gf.zeros(shape, device=device) for name, shape in shapes.items()}
        self.grad_output = gf.zeros((tokens, hidden), device=device)
        self.draw()

        formats = [FORMATS[dtype] for dtype in dtypes]
        gate, up = Stack.empty(device, formats[:2], (count, width, hidden))
        (down,) = Stack.empty(device, formats[2:], (count, hidden, width))
        self.frozen = {"gate": filled(rng, gate), "up": filled(rng, up), "down": filled(rng, down)}
        optional = {"gate_up_bias": (count, width, 2), "down_bias": (count, hidden), "scales": count}
        small = {name: rng.normal(size=shape) for name, shape in optional.items() if name in extras}
        self.frozen |= small
        self.weights = ExpertWeights(gate, up, down, **{name: gf.tensor(small[name], device=device) for name in small})

    def draw(self):
        for each in (*self.given.values(), self.grad_output):
            each.write(self.rng.normal(size=each.shape))

    def loss(self):
        given = self.given
        output = mixture_of_experts(
            given["x"],
            given["logits"],
            self.weights,
            norm=SimpleNamespace(weight=given["norm"], eps=1e-5) if "norm" in given else None,
            shared=(given["shared_output"], given["shared_gate"]) if "shared_output" in given else None,
            residual=given.get("residual"),
            precision=self.precision,
            **self.options,
        )
        return (output * self.grad_output).sum()

    def gradients(self):
        return gf.value_and_grad(self.loss, self.given.values())[1]

    def assert_right(self, grads, tolerance=1e-4):
        given = {name: torch.tensor(each.numpy()).double().requires_grad_() for name, each in self.given.items()}
        frozen = {name: torch.tensor(each).double() for name, each in self.frozen.items()}
        torch_mixture(given, frozen, **self.options).backward(torch.tensor(self.grad_output.numpy()))
        for got, expected in zip(grads, given.values(), strict=True):
            assert_close(got, expected.grad.numpy(), tolerance)


EVERY_EXTRA = "norm", "shared_output", "shared_gate", "residual", "gate_up_bias", "down_bias", "scales"


def test_the_gradients_with_every_option(schedules, rng, device):
    options = {"chosen": 3, "renormalize": False, "clamped_swiglu": (1.7, 0.8), "scale": 0.7}
    case = GradientCase(rng, device, 83, 7, 67, 77, ("q4_0", "q4_0", "f16"), EVERY_EXTRA, **options)
    case.assert_right(case.gradients())


def test_a_graph_of_the_gradients_follows_new_routes(schedules, rng, device):
    case = GradientCase(rng, device, 37, 5, 96, 64, ("q4_0",) * 3, chosen=2)
    for _ in range(3):  # The last is filled in from a trace.
        with gf.CommandRecorder(device) as recorder:
            grads = case.gradients()
            graph = recorder.capture()
    case.draw()
    graph.replay()
    case.assert_right(grads)


@pytest.mark.parametrize("activation", ["gelu", "gelu_erf", "sigmoid"])
def test_the_gradients_of_one_token_among_many_experts(activation, rng, device):
    case = GradientCase(rng, device, 1, 37, 96, 64, ("q4_0",) * 3, chosen=3, activation=activation)
    case.assert_right(case.gradients())


@pytest.mark.parametrize(("tokens", "width", "parts"), [(9, 67, 1), (41, 259, 2)])
def test_the_gradients_of_stacks_and_tokens_over_the_binding_limit(tokens, width, parts, rng, small_device):
    case = GradientCase(rng, small_device, tokens, 5, width, 192, ("q8_0", "f16", "f16"), ["norm"], chosen=2)
    assert len(case.weights.up.buffers) > 1
    assert len(case.weights.up.buffers[0].parts) == parts
    case.assert_right(case.gradients())


def test_the_dispatches_of_the_gradients_do_not_grow_with_the_experts(rng, device):
    counts = []
    for experts in (5, 8):
        case = GradientCase(rng, device, 37, experts, 96, 64, ("q4_0",) * 3, chosen=2)
        with gf.CommandRecorder(device) as recorder:
            case.gradients()
            counts.append(len(recorder.commands))
    assert counts[0] == counts[1]


def test_a_gradient_for_the_frozen_experts_is_refused(rng, device):
    case = GradientCase(rng, device, 37, 5, 96, 64, ("q4_0",) * 3, ["scales"], chosen=2)
    with pytest.raises(gf.UnsupportedError, match="bias or scale has no gradient"):
        gf.value_and_grad(case.loss, [case.given["x"], case.weights.scales])


@pytest.mark.parametrize("renormalize", [False, True])
def test_the_proof_of_the_gradients_passes_and_can_fail(renormalize, device, monkeypatch):
    problem = Problem(83, 67, 77, ("q4_0", "q4_0", "f16"), gated=True)
    forward = ExpertsUse(problem, 7, 3, "clamped_swiglu", biases=True, down_biases=True, scales=True)
    use = ExpertsBackwardUse(forward, renormalize)
    assert use.check(device).error < 1e-4
    monkeypatch.setattr(
        references, "clamped_swiglu", lambda *args, right=references.clamped_swiglu: 1.01 * right(*args)
    )
    with pytest.raises(WrongResultError):
        use.check(device)
