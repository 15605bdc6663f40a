import jax
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.utils import rnn as packing

import gpuffn as gf
from tests.support import assert_close, set_family
from tests.support.torch_layers import copy_weights

KINDS = ["tanh", "relu", "lstm", "gru"]


def make(library, kind, *sizes, **options):
    options |= {"nonlinearity": kind} if kind in ("tanh", "relu") else {}
    options |= {"key": gf.random.key(7)} if library is gf else {}
    return getattr(library.nn, {"lstm": "LSTM", "gru": "GRU"}.get(kind, "RNN"))(*sizes, **options)


def parts(state):
    return list(state) if isinstance(state, tuple) else [state]


def compare(ours, oracle, params, x, state_shape, rng, given_state=True, **call):
    """`oracle(x, state)` is in PyTorch, on `params`. Checks the outputs and every gradient."""
    joined = tuple if ours.kind == "lstm" else lambda states: states[0]
    initial = [rng.normal(size=state_shape) * given_state for _ in range(1 + (ours.kind == "lstm"))]
    leaves = [torch.tensor(each, requires_grad=True) for each in (x, *initial)]
    output, final = oracle(leaves[0], joined(leaves[1:]))
    results = [output, *parts(final)]
    grads = [rng.normal(size=each.shape) for each in results]
    torch.autograd.backward(results, [torch.tensor(each) for each in grads])

    got_output, got_final = ours(x, joined(initial) if given_state else None, **call)
    grad_x, grad_initial = ours.backward(grads[0], joined(grads[1:]))
    got = [got_output, *parts(got_final), grad_x, *parts(grad_initial), *ours.grads.values()]
    expected = [*(each.detach() for each in results), *(each.grad for each in (*leaves, *params.values()))]
    assert list(ours.grads) == list(params)
    for values, wanted in zip(got, expected, strict=True):
        assert_close(values, np.zeros(values.shape) if wanted is None else wanted)


def check(kind, rng, sizes, lengths, form="padded", given_state=True, device=None, **options):
    ours = make(gf, kind, *sizes, device=device, **options)
    theirs = copy_weights(ours, make(torch, kind, *sizes, **options))
    first, steps = options.get("batch_first", False), max(lengths) + (form == "padded")
    state_shape = sizes[2] * (1 + options.get("bidirectional", False)), len(lengths), sizes[1]
    x = rng.normal(size=(len(lengths), steps, sizes[0]) if first else (steps, len(lengths), sizes[0]))

    def padded(x, state):
        output, final = theirs(packing.pack_padded_sequence(x, lengths, first, enforce_sorted=False), state)
        return packing.pad_packed_sequence(output, first, total_length=steps)[0], final

    def packed(x, state):
        output, final = theirs(packing.PackedSequence(x, example.batch_sizes), state)
        return output.data, final

    oracle, call = (theirs, {}) if form == "full" else (padded, {"lengths": lengths})
    if form == "packed":
        example = packing.pack_padded_sequence(torch.tensor(x), lengths, first, enforce_sorted=False)
        x, oracle, call = example.data.numpy(), packed, {"batch_sizes": example.batch_sizes}
    compare(ours, oracle, dict(theirs.named_parameters()), x, state_shape, rng, given_state, **call)


@settings(max_examples=12)
@pytest.mark.parametrize("kind", KINDS)
@given(
    sizes=st.tuples(st.integers(1, 31), st.integers(1, 15), st.integers(1, 3)),
    lengths=st.lists(st.integers(1, 6), min_size=1, max_size=9),
    form=st.sampled_from(["full", "padded", "packed"]),
    options=st.fixed_dictionaries(
        dict.fromkeys(["bias", "batch_first", "bidirectional", "given_state"], st.booleans())
    ),
)
def test_random_shapes_and_options(kind, sizes, lengths, form, options):
    check(kind, np.random.default_rng(0), sizes, lengths, form, **options)


@pytest.mark.parametrize("kind", KINDS)
def test_each_schedule(kind, schedules, rng):
    check(kind, rng, (21, 70, 2), [3, 9, 1, 9, 4, 2], bidirectional=True)


def labels(layer, shape):
    """Those of the dispatches of a forward and a backward pass, which are not run."""
    with gf.CommandRecorder(layer.device) as recorder:
        x = gf.zeros(shape, device=layer.device)
        gf.value_and_grad(lambda: layer(x)[0].sum(), layer.parameters())
        found = [command.label for command in recorder.commands if hasattr(command, "pipeline")]
        recorder.abort()
    return found


@pytest.fixture
def gpu_schedules(device, monkeypatch):
    set_family(monkeypatch, device, "hardware")


@pytest.mark.parametrize(("kind", "hidden"), [("gru", 35), ("tanh", 24)])
def test_a_gpus_dispatch_for_each_step(kind, hidden, gpu_schedules, rng):
    """Two steps are too few for the loop inside the kernel."""
    check(kind, rng, (5, hidden, 1), [2, 1, 2, 2, 1, 2], bidirectional=kind == "gru")


def test_large_steps_use_the_tiled_product(gpu_schedules, monkeypatch, rng):
    monkeypatch.setattr("gpuffn.kernels.rnn.steps._LEAST_TILED_WORK", 0)
    assert labels(make(gf, "gru", 5, 35), (2, 40, 5)).count("recurrent_product") == 4
    check("gru", rng, (5, 35, 1), [2] * 35 + [1] * 5, bidirectional=True)


def test_the_loop_inside_the_kernel_keeps_to_the_work_budget(gpu_schedules, device, monkeypatch, rng):
    monkeypatch.setattr(device, "work_budget", 1 << 25)
    assert 3 <= labels(make(gf, "lstm", 21, 70), (12, 3, 21)).count("lstm_backward") < 13
    check("lstm", rng, (21, 70, 1), [3, 12, 1, 9, 4, 5], bidirectional=True)


def test_the_loop_inside_the_kernel_keeps_to_the_loop_cap(gpu_schedules, device, monkeypatch, rng):
    monkeypatch.setattr(device, "work_budget", 1 << 40)
    ours, x = make(gf, "tanh", 2, 3, 1), rng.normal(size=(70_000, 1, 2))
    with torch.no_grad():
        assert_close(ours(x)[0], copy_weights(ours, make(torch, "tanh", 2, 3, 1))(torch.tensor(x))[0])


def test_the_loop_inside_the_kernel_over_the_binding_limit(small_device, monkeypatch, rng):
    set_family(monkeypatch, small_device, "hardware")
    assert 1 < labels(make(gf, "gru", 21, 20, device=small_device), (100, 3, 21)).count("gru_forward") < 10
    check("gru", rng, (21, 20, 1), [60, 11, 47], device=small_device, bidirectional=True)


@pytest.mark.parametrize("kind", ["lstm", "gru"])
@pytest.mark.parametrize("hidden", [20, 90], ids=["states", "weights too"])
def test_over_the_binding_limit(kind, hidden, small_device, rng):
    check(kind, rng, (21, hidden, 1), [60, 11, 47], device=small_device, bidirectional=True)


def test_no_batch_axis(rng):
    ours = make(gf, "lstm", 5, 6, 2, batch_first=True)
    theirs = copy_weights(ours, make(torch, "lstm", 5, 6, 2, batch_first=True))
    compare(ours, theirs, dict(theirs.named_parameters()), rng.normal(size=(4, 5)), (2, 6), rng)


def plain_cell(kind, from_input, from_hidden, state):
    if kind == "lstm":
        i, f, g, o = (from_input + from_hidden).chunk(4)
        cell = f.sigmoid() * state[1] + i.sigmoid() * g.tanh()
        return o.sigmoid() * cell.tanh(), cell
    if kind == "gru":
        (xr, xz, xn), (hr, hz, hn) = from_input.chunk(3), from_hidden.chunk(3)
        return (torch.lerp((xn + (xr + hr).sigmoid() * hn).tanh(), state[0], (xz + hz).sigmoid()),)
    return (getattr(torch, kind)(from_input + from_hidden),)


def plain_layers(kind, params, lengths, layers, masks, first_step_bias):
    """A sequence, a direction and a step at a time. A missing input matrix is MIOpen's skip mode."""

    def run(x, state):
        finals = [[None] * len(lengths) for _ in range(2 * layers)]
        for layer in range(layers):
            x = x * masks[layer - 1] if layer else x
            output = torch.zeros((*x.shape[:2], 2, parts(state)[0].shape[-1]), dtype=x.dtype)
            for b, length in enumerate(lengths):
                for d, suffix in enumerate([f"_l{layer}", f"_l{layer}_reverse"]):
                    own, w_hh = [each[2 * layer + d, b] for each in parts(state)], params[f"weight_hh{suffix}"]
                    for count, t in enumerate(range(length)[:: 1 - 2 * d]):
                        w_ih = params.get(f"weight_ih{suffix}")
                        from_input = x[t, b].repeat(len(w_hh) // x.shape[2]) if w_ih is None else w_ih @ x[t, b]
                        from_hidden = w_hh @ own[0] + params[f"bias_hh{suffix}"] * (first_step_bias or count > 0)
                        own = plain_cell(kind, from_input + params[f"bias_ih{suffix}"], from_hidden, own)
                        output[t, b, d] = own[0]
                    finals[2 * layer + d][b] = torch.stack(own)
            x = output.flatten(2)
        return x, tuple(torch.stack([torch.stack(row) for row in finals]).unbind(2))

    return run


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("lengths", "given_state"), [([2, 5, 3], False), ([2, 5, 3], True), ([1, 1], False)])
def test_miopens_modes_and_dropout(kind, lengths, given_state, rng):
    ours = make(gf, kind, 6, 6, 3, dropout=0.4, bidirectional=True, skip_input=True, first_step_bias=False)
    params = {name: torch.tensor(values, dtype=float, requires_grad=True) for name, values in ours.state_dict().items()}
    assert "weight_ih_l0" not in params
    key, masks = gf.random.key(11), []
    packed = packing.pack_padded_sequence(torch.zeros(max(lengths), len(lengths), 12), lengths, enforce_sorted=False)
    for layer in range(2):
        kept = np.array(jax.random.bernoulli(jax.random.fold_in(key, layer), 0.6, packed.data.shape))
        masks.append(packing.pad_packed_sequence(packed._replace(data=torch.tensor(kept) / 0.6))[0])
    oracle, x = (
        plain_layers(kind, params, lengths, 3, masks, given_state),
        rng.normal(size=(max(lengths), len(lengths), 6)),
    )
    compare(ours, oracle, params, x, (6, len(lengths), 6), rng, given_state, lengths=lengths, key=key)


def test_there_is_no_dropout_after_eval(rng):
    ours, x = make(gf, "gru", 5, 6, 2, dropout=0.5).eval(), rng.normal(size=(3, 2, 5))
    assert_close(ours(x)[0], copy_weights(ours, make(torch, "gru", 5, 6, 2))(torch.tensor(x))[0].detach())


@pytest.mark.parametrize("kind", KINDS)
def test_cells(kind, rng):
    name = {"lstm": "LSTMCell", "gru": "GRUCell"}.get(kind, "RNNCell")
    options = {"nonlinearity": kind} if name == "RNNCell" else {}
    torch.manual_seed(0)
    theirs, run = (
        getattr(torch.nn, name)(9, 5, **options).requires_grad_(False),
        getattr(gf, f"run_{name[:-4].lower()}_cell"),
    )
    state = expected = None
    for x in torch.tensor(rng.normal(size=(2, 7, 9)), dtype=torch.float32):
        state, expected = run(x, state, *theirs.parameters(), **options), theirs(x, expected)
    for got, wanted in zip(parts(state), parts(expected), strict=True):
        assert_close(got, wanted)


@pytest.mark.parametrize(("family", "hidden"), [("software", 300), ("hardware", 300), ("hardware", 70)])
def test_quantized_weights(family, hidden, device, monkeypatch, rng):
    set_family(monkeypatch, device, family)
    ours, x = make(gf, "lstm", 40, hidden, 1, bidirectional=True).quantize("q4_k"), rng.normal(size=(4, 2, 40))
    assert ours.weight_hh_l0.dtype == "q4_k"
    theirs, input = (
        copy_weights(ours, make(torch, "lstm", 40, hidden, 1, bidirectional=True)),
        torch.tensor(x, requires_grad=True),
    )
    (expected := theirs(input)[0]).sum().backward()
    assert_close(ours(x)[0], expected.detach())
    assert_close(ours.backward(np.ones((4, 2, 2 * hidden)))[0], input.grad)
    assert sorted(ours.grads) == sorted(name for name, _ in theirs.named_parameters() if "bias" in name)


def filled(layer, **values):
    layer.load_state_dict(
        {
            name: np.full(each.shape, 0.0) + values.get(name.split("_l")[0], 0)
            for name, each in layer.state_dict().items()
        }
    )
    return layer


def test_the_reverse_pass_starts_at_each_sequences_end():
    layer = filled(
        gf.nn.RNN(1, 1, nonlinearity="relu", bidirectional=True, batch_first=True), weight_ih=1, weight_hh=1, bias_ih=1
    )
    output, _ = layer(np.array([[4, np.nan, np.nan], [1, 2, 3]])[..., None], lengths=[1, 3])
    assert output.numpy().transpose(2, 0, 1).tolist() == [[[5, 0, 0], [2, 5, 9]], [[5, 0, 0], [9, 7, 4]]]
    layer.backward(np.ones((2, 3, 2)))
    assert all(np.isfinite(grad.numpy()).all() for grad in layer.grads.values())


def test_the_hidden_bias_counts_with_no_state():
    x = np.zeros((1, 1, 1))
    assert filled(gf.nn.GRU(1, 1), bias_hh=np.array([0, 0, 1]))(x)[0].numpy().item() == pytest.approx(
        0.231059, abs=1e-6
    )
    state = filled(gf.nn.LSTM(1, 1), bias_hh=1)(x)[1]
    assert [each.numpy().item() for each in state] == pytest.approx([0.369606, 0.556770], abs=1e-6)


@pytest.mark.parametrize(("value", "expected"), [(100, np.tanh(1)), (-100, 0)])
def test_saturated_gates(value, expected):
    assert filled(gf.nn.LSTM(1, 1), bias_ih=value)(np.zeros((1, 1, 1)))[0].numpy().item() == pytest.approx(expected)


def test_100_000_steps(rng):
    ours, x = make(gf, "tanh", 2, 3, 1), rng.normal(size=(100_000, 1, 2))
    with torch.no_grad():
        assert_close(ours(x)[0], copy_weights(ours, make(torch, "tanh", 2, 3, 1))(torch.tensor(x))[0])


def test_flat_weights():
    layer = gf.nn.RNN(2, 1, 2, bidirectional=True)
    layer.load_flat_weights(np.arange(20))
    state = {name: values.ravel().tolist() for name, values in layer.state_dict().items()}
    both = {name: state[name] + state[f"{name}_reverse"] for name in state if not name.endswith("reverse")}
    order = [f"{kind}_{side}_l{layer}" for kind in ("weight", "bias") for layer in (0, 1) for side in ("ih", "hh")]
    assert [value for name in order for value in both[name]] == layer.flat_weights().tolist() == list(range(20))


def test_an_empty_batch():
    layer = gf.nn.GRU(2, 3, bidirectional=True)
    output, final = layer(np.zeros((4, 0, 2)))
    assert (output.numpy().shape, final.numpy().shape) == ((4, 0, 6), (2, 0, 3))


def test_errors():
    layer, x = gf.nn.LSTM(2, 3), np.zeros((4, 2, 2))
    before = layer.flat_weights()
    for call, words in [
        (lambda: layer.backward(np.zeros((4, 2, 3))), "forward call first"),
        *(
            (lambda each=each: layer(x, lengths=each), "2 integers from 1 to 4")
            for each in ([0, 1], [5, 1], [1], [-1, 2])
        ),
        (lambda: layer(x, lengths=[1.5, 2]), "integers"),
        (lambda: layer(x[:, 0], batch_sizes=[1, 3]), "never rise"),
        (lambda: layer(x[:, 0], batch_sizes=[2, 1]), "sum to the 4 rows"),
        (lambda: layer(x[:, 0], lengths=[4], batch_sizes=[4]), "or else"),
        (lambda: layer(x[:0]), "time steps"),
        (lambda: layer(np.zeros((4, 2, 5))), r"x must have shape \(4, 2, 2\)"),
        (lambda: layer(x, np.zeros((1, 2, 3))), r"pair \(h, c\)"),
        (lambda: layer(x, (np.zeros((1, 3, 3)),) * 2), r"h0 must have shape \(1, 2, 3\)"),
        (lambda: layer.load_flat_weights(np.zeros(5)), "array must have shape"),
        (lambda: gf.nn.GRU(2, 3, dropout=1.5), "dropout"),
        (lambda: gf.nn.GRU(2, 3, skip_input=True), "input_size = hidden_size"),
        (lambda: gf.nn.RNN(2, 3, nonlinearity="gelu"), "nonlinearity"),
    ]:
        with pytest.raises(gf.Error, match=words):
            call()
    assert np.array_equal(layer.flat_weights(), before)
