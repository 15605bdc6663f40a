import numpy as np
import pytest

import gpuffn as gf
from gpuffn.kernels.attention import Angles, HeadNorms, Heads, KVCache, record_attention, record_rotation
from gpuffn.kernels.positions import Positions
from tests.support import assert_close, set_family
from tests.support.oracles import inv_rms


def positions_of(device, positions, slots, sequences, capacity=None):
    table = gf.tensor(
        [(position, slot, 0, 0) for position, slot in zip(positions, slots, strict=True)], "u32", device=device
    )
    bounds = range(capacity) if capacity else range(min(positions), max(positions) + 1)
    return Positions(table, sequences, bounds, range(min(slots), max(slots) + 1))


def rotated(x, frequencies, interleaved):
    pairs = len(frequencies)
    first, second = (
        (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)) if interleaved else (slice(pairs), slice(pairs, 2 * pairs))
    )
    turned = (x[..., first] + 1j * x[..., second]) * np.exp(1j * np.arange(len(x))[:, None, None] * frequencies)
    x = x.copy()
    x[..., first], x[..., second] = turned.real, turned.imag
    return x


def reference(projections, heads, frequencies, interleaved, norms):
    q, k, v = np.split(
        projections.reshape(len(projections), -1, heads.size), [heads.count, heads.count + heads.kv_count], 1
    )
    if norms is not None:
        q, k, v = (x * inv_rms(x) * weight for x, weight in zip((q, k, v), norms, strict=True))
    q, k = (rotated(x, frequencies, interleaved) for x in (q, k))
    k, v = (np.repeat(x.astype(np.float16).astype(float), heads.count // heads.kv_count, 1) for x in (k, v))
    distance = np.subtract.outer(np.arange(len(q)), np.arange(len(q)))
    scores = np.einsum("qhd,khd->hqk", q, k) * heads.scale
    scores[:, (distance < 0) | (distance >= (heads.window or np.inf))] = -np.inf
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), v).reshape(len(q), -1)


def check(device, rng, heads, pairs, interleaved, normed, lengths=(301, 37), chunk=150):
    """Prefill two sequences in chunks, then decode the last token of both at once."""
    capacity, frequencies = max(lengths) + 9, 100.0 ** -np.linspace(0, 1, pairs)
    angles, cache = Angles(device, [frequencies], capacity, interleaved), KVCache(device, heads, 3, capacity)
    weights = rng.normal(size=(3, heads.size)) if normed else None
    norms = HeadNorms(gf.tensor(weights, device=device), 1e-6, True) if normed else None
    inputs = [
        rng.normal(size=(length, (heads.count + 2 * heads.kv_count) * heads.size)).astype("f4") for length in lengths
    ]
    expected = [reference(x.astype(float), heads, frequencies, interleaved, weights) for x in inputs]

    def attend(x, positions):
        with gf.CommandRecorder(device) as recorder:
            queries = record_rotation(recorder, gf.tensor(x, device=device), positions, heads, angles, cache, norms)
            return record_attention(recorder, queries, positions, heads, cache)

    # A key that lies near the middle between two f16 values may round the other way.
    for slot, x, wanted in zip((2, 0), inputs, expected, strict=True):
        for start in range(0, len(x) - 1, chunk):
            rows = list(range(start, min(start + chunk, len(x) - 1)))
            assert_close(attend(x[rows], positions_of(device, rows, [slot] * len(rows), 1)), wanted[rows], 1e-3)
    got = attend([x[-1] for x in inputs], positions_of(device, [length - 1 for length in lengths], [2, 0], 2, capacity))
    assert_close(got, [wanted[-1] for wanted in expected], 1e-3)


@pytest.mark.parametrize(
    ("heads", "pairs", "interleaved", "normed"),
    [
        (Heads(6, 2, 64, 0.125), 32, True, False),
        (Heads(7, 1, 10, 0.5, window=19), 5, False, True),
        (Heads(2, 2, 96, 0.1, window=200), 12, False, False),
        (Heads(10, 1, 4, 30.0), 1, True, False),
    ],
    ids=["grouped", "narrow window", "partial rotation", "sharp"],
)
def test_against_float64(heads, pairs, interleaved, normed, schedules, device, rng):
    check(device, rng, heads, pairs, interleaved, normed)


def test_the_largest_head(schedules, device, rng):
    check(device, rng, Heads(2, 1, 512, 0.04), 64, False, False, lengths=(20, 3))


def test_a_cache_in_parts_and_work_in_pieces(schedules, small_device, rng, monkeypatch):
    set_family(monkeypatch, small_device, schedules)
    monkeypatch.setattr(small_device, "work_budget", 500_000)
    check(small_device, rng, Heads(4, 2, 64, 0.125, window=250), 32, False, False, chunk=25)


def test_a_context_beyond_the_loop_cap(schedules, device):
    """With keys of 0, attention is the mean of the values."""
    length, heads = 140_000, Heads(1, 1, 8, 1.0)
    cache, values = KVCache(device, heads, 1, length), np.linspace(0, 1, length).astype(np.float16)
    cells = np.zeros((length, 2, 8), np.float16)
    cells[:, 1] = values[:, None]
    cache.parts[0].write(cells.reshape(length, 16).view(np.uint32))
    with gf.CommandRecorder() as recorder:
        got = record_attention(
            recorder, gf.zeros((2, 1, 8)), positions_of(device, [length - 2, length - 1], [0, 0], 1), heads, cache
        )
    assert_close(got, np.full((2, 8), values.astype(float).mean()))


@pytest.mark.parametrize(
    ("position", "frequencies", "interleaved", "query", "expected"),
    [
        (131071, [1, 1], True, [1, 0, 0, 0], [-0.8179835, -0.5752417, 0, 0]),
        (1, [1, 0.01], True, [1, 0, 0, 0], [0.540302, 0.841471, 0, 0]),
        (1, [1, 0.01], False, [1, 0, 0, 0], [0.540302, 0, 0.841471, 0]),
    ],
)
def test_known_rotations(position, frequencies, interleaved, query, expected, device):
    heads = Heads(1, 1, 4, 1.0)
    angles, cache = Angles(device, [frequencies], position + 1, interleaved), KVCache(device, heads, 1, position + 1)
    with gf.CommandRecorder() as recorder:
        got = record_rotation(
            recorder, gf.tensor([query * 3], "f32"), positions_of(device, [position], [0], 1), heads, angles, cache
        )
    np.testing.assert_allclose(got.numpy()[0, 0, :4], expected, atol=1e-6)
