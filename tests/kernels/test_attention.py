from dataclasses import replace

import numpy as np
import pytest

import gpuffn as gf
from gpuffn.engine.images import ImageSpans, TileSpan
from gpuffn.kernels import attention_schedules
from gpuffn.kernels.attention import record_attention
from gpuffn.kernels.kv_cache import Heads, KVCache
from gpuffn.kernels.positions import BLOCK, BlockTables, Positions
from gpuffn.kernels.rotation import Angles, HeadNorms, record_rotation
from gpuffn.kernels.stages import Stage, in_stage
from gpuffn.models.vision import Tile
from tests.support import assert_close, set_family
from tests.support.oracles import inv_rms


def cache_of(device, heads, blocks, dtype="f16"):
    cache = KVCache(device, heads, dtype)
    cache.pages.grow(blocks)
    return cache


def positions_of(cache, spans, tables, padding=0):
    """`spans` has the positions of each sequence, and `tables` its blocks."""
    width, device = tables.shape[1], cache.pages.device
    tokens = [(position, index * width, 0, 1) for index, span in enumerate(spans) for position in span]
    sequences = [(sum(map(len, spans[:index])), len(span), 0, span.start) for index, span in enumerate(spans)]
    tensors = (gf.tensor(rows + [(0, 0, 0, 0)] * padding, "u32", device=device) for rows in (tokens, sequences))
    blocks = BlockTables(gf.tensor(tables, "u32", device=device), tuple(range(len(cache.pages.parts))))
    return Positions(*tensors, width * BLOCK, len(tokens) == len(spans), {cache.heads.window: blocks})


def rotated(x, frequencies, interleaved):
    pairs = len(frequencies)
    first, second = (
        (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)) if interleaved else (slice(pairs), slice(pairs, 2 * pairs))
    )
    turned = (x[..., first] + 1j * x[..., second]) * np.exp(1j * np.arange(len(x))[:, None, None] * frequencies)
    x = x.copy()
    x[..., first], x[..., second] = turned.real, turned.imag
    return x


def stored(x, dtype):
    if dtype == "f16":
        return x.astype(np.float16).astype(float)
    groups = np.split(x, range(32, x.shape[-1], 32), -1)
    steps = [np.abs(each).max(-1, keepdims=True).astype(np.float16).astype(float) / 127 for each in groups]
    return np.concatenate([np.round(each / step) * step for each, step in zip(groups, steps, strict=True)], -1)


def reference(projections, heads, frequencies, interleaved, norms, dtype):
    q, k, v = np.split(
        projections.reshape(len(projections), -1, heads.size), [heads.count, heads.count + heads.kv_count], 1
    )
    if norms is not None:
        q, k, v = (x * inv_rms(x) * weight for x, weight in zip((q, k, v), norms, strict=True))
    q, k = (rotated(x, frequencies, interleaved) for x in (q, k))
    k, v = (np.repeat(stored(x, dtype), heads.count // heads.kv_count, 1) for x in (k, v))
    distance = np.subtract.outer(np.arange(len(q)), np.arange(len(q)))
    scores = np.einsum("qhd,khd->hqk", q, k) * heads.scale
    scores[:, (distance < 0) | (distance >= (heads.window or np.inf))] = -np.inf
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), v).reshape(len(q), -1)


def check(
    device, rng, heads, pairs, interleaved, normed, lengths=(301, 37, 5), chunk=150, dtype="f16", precision="exact"
):
    """Prefill the sequences together in ragged chunks, then decode the last token of all at once."""
    width, frequencies = max(lengths) // BLOCK + 1, 100.0 ** -np.linspace(0, 1, pairs)
    tables = rng.permutation(len(lengths) * width).reshape(-1, width)
    angles, cache = (
        Angles(device, [frequencies], width * BLOCK, interleaved),
        cache_of(device, heads, tables.size, dtype),
    )
    weights = rng.normal(size=(3, heads.size)) if normed else None
    norms = HeadNorms(gf.tensor(weights, device=device), 1e-6, True) if normed else None
    inputs = [
        rng.normal(size=(length, (heads.count + 2 * heads.kv_count) * heads.size)).astype("f4") for length in lengths
    ]
    expected = [reference(x.astype(float), heads, frequencies, interleaved, weights, dtype) for x in inputs]
    steps = [
        [range(start, min(start + chunk, length - 1)) for length in lengths]
        for start in range(0, max(lengths) - 1, chunk)
    ]
    kernels = set()
    for spans in [*steps, [range(length - 1, length) for length in lengths]]:
        live = [index for index, span in enumerate(spans) if span]
        x, wanted = (np.concatenate([each[index][spans[index]] for index in live]) for each in (inputs, expected))
        positions = positions_of(cache, [spans[index] for index in live], tables[live], padding=1)
        with gf.CommandRecorder(device) as recorder:
            padded = gf.tensor(np.pad(x, ((0, 1), (0, 0)), constant_values=np.nan), device=device)
            got = record_attention(recorder, padded, positions, heads, angles, cache, norms, precision=precision)
            kernels.update(shader.kernel for shader in gf.Kernel.used_in(recorder))
        # A key that lies near the middle between two stored values may round the other way.
        assert_close(got.numpy()[:-1], wanted, 1e-3 if dtype == "f16" else 3e-3)
    assert ("matrix" in kernels) == (precision == "fast")
    return recorder.get_stats().op_label_counts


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


def check_images(device, rng, heads, precision="exact"):
    """Two images in one step, after some text that is in the cache. Each is seen whole, and lies on a grid."""
    length, cached, sections = 190, 20, (3, 3, 2)
    tiles = {30: Tile(0, 0, 9, 11), 140: Tile(0, 0, 8, 5)}
    spans = [TileSpan(start, tile, 0, None) for start, tile in tiles.items()]
    images = ImageSpans(spans, seen_whole=True, on_grid=True)

    places, image_of = [], []
    while len(places) < length:
        start = int(np.max(places, initial=-1)) + 1
        tile = tiles.get(len(places), Tile(0, 0, 1, 1))
        image_of += [len(places)] * tile.tokens
        places += [(start, start + row, start + column) for row, column in np.ndindex(tile.rows, tile.columns)]
    frequencies = 100.0 ** -np.linspace(0, 1, 8)
    turns = np.exp(1j * np.array(places)[:, None, [0, 1, 2, 0, 1, 2, 0, 1]] * frequencies)
    x = rng.normal(size=(length, heads.count + 2 * heads.kv_count, 16)).astype("f4")
    turned = (x[..., :8] + 1j * x[..., 8:]) * turns
    q, k, _ = np.split(np.concatenate([turned.real, turned.imag], -1), [heads.count, heads.count + heads.kv_count], 1)
    k, v = (np.repeat(stored(each, "f16"), heads.count // heads.kv_count, 1) for each in (k, x[:, -heads.kv_count :]))
    distance = np.subtract.outer(np.arange(length), np.arange(length))
    is_seen = ((distance >= 0) | np.equal.outer(image_of, image_of)) & (distance < (heads.window or np.inf))
    weights = np.where(is_seen, np.exp(np.einsum("qhd,khd->hqk", q, k) * heads.scale), 0)
    expected = np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), v).reshape(length, -1)

    tables = rng.permutation(12)[None]
    angles, cache = Angles(device, [frequencies], 192, False, sections=sections), cache_of(device, heads, 12)
    for span in (range(cached), range(cached, length)):
        words = gf.tensor([images.place(position).words(0, False) for position in span], "u32", device=device)
        positions = replace(positions_of(cache, [span], tables), tokens=words, has_images=True, looks_ahead=True)
        with gf.CommandRecorder(device) as recorder:
            rows = gf.tensor(x[span].reshape(len(span), -1), device=device)
            got = record_attention(recorder, rows, positions, heads, angles, cache, precision=precision)
        assert_close(got, expected[span], 1e-3 if precision == "exact" else 3e-3)


@pytest.mark.parametrize("window", [None, 25])
def test_images_that_are_seen_whole_and_lie_on_a_grid(window, schedules, device, rng):
    check_images(device, rng, Heads(4, 2, 16, 0.25, window))


def test_a_large_group_decodes_past_the_narrow_context(device, rng, monkeypatch):
    set_family(monkeypatch, device, "hardware")
    check(device, rng, Heads(8, 1, 16, 0.25), 8, False, True, lengths=(1100, 3), chunk=500)


@pytest.mark.parametrize("chunk", [20, 150], ids=["side by side", "in turn"])
@pytest.mark.parametrize("window", [None, 70])
def test_the_prompt_stage_in_segments(chunk, window, device, rng, monkeypatch):
    set_family(monkeypatch, device, "hardware")
    monkeypatch.setattr(attention_schedules, "PROMPT_SEGMENT", 64)
    heads = Heads(4, 2, 16, 0.25, window)
    in_stage(Stage.PROMPT, lambda: check(device, rng, heads, 8, False, False, lengths=(301, 301), chunk=chunk))


def test_the_largest_head(schedules, device, rng):
    check(device, rng, Heads(2, 1, 512, 0.04), 64, False, False, lengths=(20, 3))


@pytest.mark.parametrize("heads", [Heads(4, 2, 64, 0.125), Heads(3, 1, 74, 0.1, window=40)], ids=["whole", "ragged"])
def test_the_8_bit_cache(heads, schedules, device, rng):
    check(device, rng, heads, 12, False, heads.window, lengths=(150, 37), dtype="q8_0")


def test_rope_takes_no_dispatch_in_decode(schedules, device, rng):
    assert check(device, rng, Heads(10, 1, 4, 30.0), 1, True, False, lengths=(20, 3)) == {"attention": 1}


def test_a_cache_in_parts_and_work_in_pieces(schedules, small_device, rng, monkeypatch):
    set_family(monkeypatch, small_device, schedules)
    monkeypatch.setattr(small_device, "work_budget", 500_000)
    check(small_device, rng, Heads(4, 2, 64, 0.125, window=250), 32, False, False, chunk=12)


def test_a_context_beyond_the_loop_cap(schedules, device):
    """With keys of 0, attention is the mean of the values."""
    length, heads = 140_000, Heads(1, 1, 8, 1.0)
    cache, values = cache_of(device, heads, length // BLOCK), np.linspace(0, 1, length).astype(np.float16)
    cells = np.zeros((length, 2, 8), np.float16)
    cells[:, 1] = values[:, None]
    cache.pages.parts[0].write(cells.reshape(-1, 16 * BLOCK).view(np.uint32))
    positions = positions_of(cache, [range(length - 2, length)], np.arange(length // BLOCK)[None])
    with gf.CommandRecorder() as recorder:
        got = record_attention(
            recorder, gf.zeros((2, 8)), positions, heads, Angles(device, [[1.0]], length, True), cache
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
    angles, cache = Angles(device, [frequencies], position + 1, interleaved), cache_of(device, heads, 1)
    positions = positions_of(cache, [range(position, position + 1)], np.zeros((1, position // BLOCK + 1), int))
    with gf.CommandRecorder() as recorder:
        got = record_rotation(recorder, gf.tensor([query * 3], "f32"), positions, heads, angles, cache)
    np.testing.assert_allclose(got.numpy()[0, 0, :4], expected, atol=1e-6)
