"""The kernels' maths in float64 NumPy."""

import math
from collections.abc import Mapping

import numpy as np

from gpuffn.checks import Array


def sigmoid(x: Array) -> Array:
    return np.asarray(0.5 + 0.5 * np.tanh(x / 2))


def silu(x: Array) -> Array:
    return np.asarray(x * sigmoid(x))


def gelu(x: Array) -> Array:
    return np.asarray(x * sigmoid(2 * np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


def gelu_erf(x: Array) -> Array:
    return np.asarray(x * (0.5 + 0.5 * np.vectorize(math.erf)(x / np.sqrt(2))))


def clamped_swiglu(gate: Array, up: Array, alpha: float, limit: float) -> Array:
    return np.asarray(silu(alpha * np.minimum(gate, limit)) / alpha * (np.clip(up, -limit, limit) + 1))


ACTIVATIONS = {"sigmoid": sigmoid, "silu": silu, "gelu": gelu, "gelu_erf": gelu_erf}


def normed(x: Array, eps: float = 1e-6) -> Array:
    return np.asarray(x / np.sqrt(np.mean(np.square(x, dtype=np.float64), -1, keepdims=True) + eps))


def softmax(x: Array) -> Array:
    weights = np.exp(x - x.max(-1, keepdims=True))
    return np.asarray(weights / weights.sum(-1, keepdims=True))


def attention(q: Array, k: Array, v: Array, angles: Array, last_seen: Array, sinks: Array | None = None) -> Array:
    """Of the last queries of a sequence. Each is [tokens, heads, size]; RoPE turns the two halves of a head.

    `angles` is [positions, pairs], and each query attends to the positions up to its entry of `last_seen`.
    """

    def rotated(x: Array, first: int) -> Array:
        low, high = np.split(x, 2, -1)
        turned = (low + 1j * high) * np.exp(1j * angles[first:, None])
        return np.concatenate([turned.real, turned.imag], -1)

    first = len(k) - len(q)
    size = q.shape[-1]
    queries = rotated(q, first).reshape(len(q), k.shape[1], -1, size).transpose(1, 2, 0, 3)
    keys, values = (x.astype(np.float16).astype(float).transpose(1, 0, 2)[:, None] for x in (rotated(k, 0), v))
    scores = queries @ keys.swapaxes(-1, -2) * size**-0.5
    scores[..., np.arange(len(k)) > last_seen[:, None]] = -np.inf
    weights = softmax(scores)
    if sinks is not None:
        weights *= sigmoid(np.logaddexp.reduce(scores, -1, keepdims=True) - sinks.reshape(k.shape[1], -1, 1, 1))
    return np.asarray(weights @ values).transpose(2, 0, 1, 3).reshape(len(q), -1)


def recurrent(kind: str, weights: Mapping[str, Array], x: Array) -> Array:
    """One layer in one direction, from a state of zeros."""
    w_ih, w_hh, b_ih, b_hh = (weights[f"{name}_l0"] for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh"))
    hidden = cell = np.zeros((x.shape[1], w_hh.shape[1]))
    outputs = []
    for step in x:
        a = step @ w_ih.T + b_ih
        b = hidden @ w_hh.T + b_hh
        if kind == "LSTM":
            input, forget, candidate, output = np.split(a + b, 4, -1)
            cell = sigmoid(forget) * cell + sigmoid(input) * np.tanh(candidate)
            hidden = sigmoid(output) * np.tanh(cell)
        elif kind == "GRU":
            reset, update, _ = np.split(sigmoid(a + b), 3, -1)
            hidden = update * hidden + (1 - update) * np.tanh(np.split(a, 3, -1)[2] + reset * np.split(b, 3, -1)[2])
        else:
            hidden = np.tanh(a + b)
        outputs.append(hidden)
    return np.array(outputs)


def delta_net(projections: Array, taps: Array, rates: Array, size: int) -> Array:
    """With one key head, and heads of one size."""
    channels = len(taps)
    heads = rates.shape[1]
    padded = np.pad(projections[:, :channels], ((taps.shape[1] - 1, 0), (0, 0)))
    mixed = silu((np.lib.stride_tricks.sliding_window_view(padded, taps.shape[1], 0) * taps).sum(-1))
    state = np.zeros((heads, size, size))
    outputs = []
    for row, (beta, step) in zip(mixed, projections[:, channels:].reshape(-1, 2, heads), strict=True):
        query, key = normed(row[: 2 * size].reshape(2, size), 1e-6 / size) / size**0.5
        state *= np.exp(rates[0] * np.logaddexp(0, step + rates[1]))[:, None, None]
        state += key[:, None] * (sigmoid(beta)[:, None] * (row[2 * size :].reshape(heads, size) - key @ state))[:, None]
        outputs.append(query @ state / size**0.5)
    return np.array(outputs)
