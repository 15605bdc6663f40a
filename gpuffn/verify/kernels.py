"""Each kernel beside the matrix product, on random data of any size."""

from collections.abc import Callable
from statistics import NormalDist

import numpy as np

from gpuffn import nn, random
from gpuffn.checks import Array
from gpuffn.kernels.attention import Angles, HeadNorms, Heads, KVCache, record_attention, record_rotation
from gpuffn.kernels.delta_net import DeltaRule, RecurrentState, record_delta_net
from gpuffn.kernels.embedding import record_embedding
from gpuffn.kernels.losses import record_cross_entropy, record_mse_loss
from gpuffn.kernels.operands import chunks
from gpuffn.kernels.positions import Positions
from gpuffn.kernels.rmsnorm import record_rmsnorm, record_rmsnorm_backward
from gpuffn.kernels.rprop import record_rprop_step
from gpuffn.kernels.sampling import Sampler, Sampling
from gpuffn.kernels.threefry import record_threefry2x32
from gpuffn.runtime.device import Device
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import Tensor, tensor
from gpuffn.verify import references
from gpuffn.verify.case import Case, checked, require_close
from gpuffn.verify.weights import random_matrix


def normal(*shape: int) -> Array:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def sequence_positions(device: Device, first: int, count: int) -> Positions:
    table = tensor([(position, 0, 0, 0) for position in range(first, first + count)], "u32", device=device)
    return Positions(table, 1, range(first, first + count), range(1))


def embedding(device: Device, dtype: str, by_slot: bool = False) -> Case:
    matrix, recorder = random_matrix(dtype, 5, 515, np.random.default_rng(0)), CommandRecorder(device)
    ids, slots = np.array([4, 0, 2]), [2, 0, 1] if by_slot else [0, 1, 2]
    positions = Positions(tensor([(0, slot, 0, 0) for slot in slots], "u32", device=device), 3, range(1), range(3))
    rows = record_embedding(
        recorder, matrix.upload(device), tensor(ids, "u32", device=device), 1.0, positions if by_slot else None
    )
    return checked(recorder, [(rows, matrix.product(np.eye(515)).T[ids[slots]])], 1e-6)


def rmsnorm(device: Device, rows: int, columns: int, with_residual: bool = False) -> Case:
    x, weight, recorder = normal(rows, columns), normal(columns), CommandRecorder(device)
    output = record_rmsnorm(recorder, x, weight, residual=x[::-1] if with_residual else None)
    return checked(recorder, [(output, references.normed(x) * weight + with_residual * x[::-1])], nbytes=2 * x.nbytes)


def rmsnorm_backward(device: Device, rows: int, columns: int) -> Case:
    (x, grad), weight, recorder = normal(2, rows, columns), normal(columns), CommandRecorder(device)
    unit, scaled = references.normed(x), grad * weight
    grad_x = (scaled - unit * np.mean(scaled * unit, -1, keepdims=True)) / np.sqrt(
        np.mean(x * x, -1, keepdims=True) + 1e-6
    )
    grads = record_rmsnorm_backward(recorder, grad, x, weight)
    return checked(recorder, list(zip(grads, (grad_x, (grad * unit).sum(0)), strict=True)), nbytes=3 * x.nbytes)


def rprop(device: Device, count: int) -> Case:
    (values, grad, previous), recorder = normal(3, count), CommandRecorder(device)
    state = [tensor(each, device=device) for each in (values, previous, np.ones(count, np.float32))]
    record_rprop_step(recorder, state[0], grad, state[1], state[2])
    agreement = np.sign(grad * previous)
    counted, step = np.where(agreement < 0, 0, grad), np.array([0.5, 1, 1.2])[agreement.astype(int) + 1]
    expected = values - np.sign(counted) * step, counted, step
    return checked(recorder, list(zip(state, expected, strict=True)), nbytes=7 * values.nbytes)


def random_bits(device: Device, count: int) -> Case:
    key, recorder = random.key(1701), CommandRecorder(device)
    words = random.split(key, count)  # the host's own Threefry, of the same counters
    return checked(
        recorder, [(random.bits(key, count, recorder=recorder), words[:, 0] ^ words[:, 1])], 0, nbytes=4 * count
    )


def random_draws(device: Device) -> Case:
    key, logits, recorder = random.key(1701), normal(9, 111), CommandRecorder(device)
    words = random.split(key, logits.shape)
    uniform = ((words[..., 0] ^ words[..., 1]) >> 9) * 2.0**-23
    counters = np.arange(logits.size).reshape(logits.shape)
    results = [
        (record_threefry2x32(recorder, key, 0 * counters, counters)[1], words[..., 1]),
        (random.uniform(key, logits.shape, recorder=recorder), uniform),
        (random.normal(key, logits.shape, recorder=recorder), np.vectorize(NormalDist().inv_cdf)(uniform + 2.0**-25)),
        (random.categorical(key, logits, recorder=recorder), np.argmax(logits - np.log(-np.log(uniform)), -1)),
    ]
    return checked(recorder, results)


def losses(device: Device) -> Case:
    (logits, other), labels, recorder = normal(2, 70, 37), np.arange(70) % 37, CommandRecorder(device)
    chances, difference = references.softmax(logits.astype(float)), logits - other
    got = [*record_cross_entropy(recorder, logits, labels), *record_mse_loss(recorder, logits, other)]
    expected = [-np.log(chances[np.arange(70), labels]).mean(), (chances - np.eye(37)[labels]) / 70]
    expected += [np.mean(difference**2), 2 * difference / difference.size]
    return checked(recorder, list(zip(got, expected, strict=True)))


def attention(
    device: Device,
    heads: Heads,
    length: int,
    tokens: int,
    interleaved: bool = False,
    normed: bool = False,
    part_cells: int | None = None,
) -> Case:
    """The last `tokens` of a sequence of `length`."""
    frequencies = 1e4 ** -np.linspace(0, 1, heads.size // 2)
    inputs, weights = normal(length, heads.count + 2 * heads.kv_count, heads.size), 1 + normal(3, heads.size) / 8
    angles, cache = Angles(device, [frequencies], length, interleaved), KVCache(device, heads, 1, length, part_cells)
    norms = HeadNorms(tensor(weights, device=device), 1e-6, False) if normed else None
    for first, count in [*chunks(length - tokens, 256), (length - tokens, tokens)]:
        positions, projections = (
            sequence_positions(device, first, count),
            inputs[first : first + count].reshape(count, -1),
        )
        with CommandRecorder(device) as recorder:
            queries = record_rotation(
                recorder, tensor(projections, device=device), positions, heads, angles, cache, norms
            )
    q, k, v = np.split(inputs, [heads.count, heads.count + heads.kv_count], 1)
    if normed:
        q, k, v = references.normed(q) * weights[0], references.normed(k) * weights[1], v * weights[2]
    if interleaved:
        q, k = (np.concatenate([each[..., ::2], each[..., 1::2]], -1) for each in (q, k))
    recorder = CommandRecorder(device)
    output = record_attention(recorder, queries, positions, heads, cache)
    results = [(output, references.attention(q[-tokens:], k, v, frequencies))]
    work = 2 * heads.count * heads.size * sum(range(length - tokens + 1, length + 1))
    return checked(recorder, results, 1e-3, nbytes=cache.nbytes, multiply_adds=work)  # a key may round the other way


def sampling(device: Device, vocabulary: int, options: Sampling | None = None) -> Case:
    """Against the same Gumbel noise on the host. The default has top-k and top-p."""
    options, logits = options or Sampling(temperature=0.8, top_k=40, top_p=0.9, seed=5), normal(1, vocabulary)
    kept = np.argsort(-logits[0], kind="stable")[: options.top_k or None]
    expected = kept[0]
    if options.temperature:
        words = random.split(random.fold_in(random.key(options.seed), 0), vocabulary)
        noise = -np.log(-np.log(np.maximum(((words[:, 0] ^ words[:, 1]) >> 9) * 2.0**-23, 1e-38)))
        chances = references.softmax(logits[0, kept].astype(np.float64) / options.temperature)
        kept = kept[(np.cumsum(chances) - chances <= options.top_p) & (chances >= options.min_p * chances[0])]
        expected = kept[np.argmax(logits[0, kept] / options.temperature + noise[kept])]
    # No token has been seen, so a penalty changes nothing in the run that is checked.
    sampler, recorder, settings = Sampler(device, 1, vocabulary), CommandRecorder(device), options.words(0)
    operands = tensor(logits, device=device), sequence_positions(device, 0, 1), tensor(settings, device=device)
    sampler.record(recorder, *operands, sampler.filters_for([settings]))
    return checked(recorder, [(sampler.tokens, [expected])], 0, nbytes=logits.nbytes)


def delta_net(device: Device, size: int = 8, tap_count: int = 3, tiled_heads: bool = False) -> Case:
    tokens, heads = 5, 2
    projections, taps, rates = (
        normal(tokens, 4 * size + 2 * heads),
        normal(4 * size, tap_count),
        -np.abs(normal(2, heads)),
    )
    rule, recorder = (
        DeltaRule(1, heads, size, size, tiled_heads, *(tensor(each, device=device) for each in (taps, rates))),
        CommandRecorder(device),
    )
    positions, state = sequence_positions(device, 0, tokens), RecurrentState(device, rule, 1)
    output = record_delta_net(recorder, tensor(projections, device=device), positions, rule, state)
    return checked(recorder, [(output, references.delta_net(projections, taps, rates, size))])


def _with_gradients(
    layer: nn.Module, forward: Callable[..., Tensor], reference: Callable[..., Array], x: Array
) -> Case:
    """The gradients are checked along one random direction, against a central difference."""
    recorder, weights = (
        CommandRecorder(layer.device),
        {name: each.astype(float) for name, each in layer.state_dict().items()},
    )
    output = forward(x, recorder)
    grad = normal(*output.shape)
    layer.backward(grad, recorder=recorder)
    case = checked(recorder, [(output, reference(weights, x))])
    nudge = {name: normal(*each.shape).astype(float) for name, each in weights.items()}
    ends = [reference({name: weights[name] + step * nudge[name] for name in weights}, x) for step in (1e-6, -1e-6)]
    slope = sum(np.sum(layer.grads[name].numpy() * nudge[name]) for name in weights)
    require_close(slope, np.sum((ends[0] - ends[1]) * grad) / 2e-6, 1e-3)
    return case


def recurrent(device: Device, kind: str) -> Case:
    layer = getattr(nn, kind)(9, 21, key=random.key(0), device=device)
    return _with_gradients(
        layer,
        lambda x, recorder: layer(x, recorder=recorder)[0],
        lambda weights, x: references.recurrent(kind, weights, x),
        normal(3, 5, 9),
    )


def ffn_layer(device: Device) -> Case:
    def reference(weights: dict[str, Array], x: Array) -> Array:
        gate, up, down = weights.values()
        return np.asarray(references.silu(x @ gate.T) * (x @ up.T) @ down.T)

    layer = nn.FFN(9, 21, key=random.key(0), device=device)
    return _with_gradients(layer, lambda x, recorder: layer(x, recorder=recorder), reference, normal(15, 9))
