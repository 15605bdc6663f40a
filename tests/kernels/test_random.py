import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpuffn as gf

SHAPES = [(), (1,), (3, 0), (7, 11, 13), (100_003,)]


def same(got, expected):
    got, expected = np.asarray(got), np.asarray(expected)
    return got.shape == expected.shape and got.tobytes() == expected.astype(got.dtype).tobytes()


@pytest.mark.parametrize(
    ("counter", "key", "expected"),
    [
        ((0, 0), (0, 0), (0x6B200159, 0x99BA4EFE)),
        ((2**32 - 1,) * 2, (2**32 - 1,) * 2, (0x1CB996FC, 0xBB002BE7)),
        ((0x243F6A88, 0x85A308D3), (0x13198A2E, 0x03707344), (0xC4923A9C, 0x483DF7A0)),
    ],
)
def test_random123_known_answers(counter, key, expected):
    assert tuple(word.numpy().item() for word in gf.run_threefry2x32(key, *counter)) == expected


def test_known_streams_and_seeds():
    assert gf.random.bits(gf.random.key(1701), 3).numpy().tolist() == [1111271205, 2679469115, 974515252]
    assert gf.random.split(gf.random.key(42)).tolist() == [[1832780943, 270669613], [64467757, 2916123636]]
    assert (gf.random.key(-1000).tolist(), gf.random.key(2**32 + 5).tolist()) == ([4294967295, 4294966296], [1, 5])


@given(seed=st.integers(0, 2**31 - 1), data=st.integers(0, 2**32 - 1), num=st.integers(1, 4))
def test_keys_are_jaxs(seed, data, num):
    key = gf.random.key(seed)
    assert same(key, jax.random.PRNGKey(seed))
    assert same(gf.random.split(key, num), jax.random.split(key, num))
    assert same(gf.random.fold_in(key, data), jax.random.fold_in(key, data))


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_draws_are_jaxs(shape, rng):
    key = rng.integers(0, 2**32, 2, np.uint32)
    assert same(gf.random.bits(key, shape), jax.random.bits(key, shape))
    assert same(gf.random.uniform(key, shape), jax.random.uniform(key, shape))
    assert same(gf.random.bernoulli(key, 0.3, shape), jax.random.bernoulli(key, 0.3, shape))
    np.testing.assert_allclose(
        gf.random.uniform(key, shape, -3, 7).numpy(), jax.random.uniform(key, shape, "f", -3, 7), atol=1e-6
    )
    np.testing.assert_allclose(gf.random.normal(key, shape).numpy(), jax.random.normal(key, shape), rtol=0, atol=1e-4)


def test_the_tails_of_the_normal():
    key = gf.random.key(5)
    expected = np.asarray(jax.random.normal(key, (4_000_000,)))
    assert np.abs(expected).max() > 4.8
    np.testing.assert_allclose(gf.random.normal(key, expected.shape).numpy(), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("shape", [(5,), (300, 7), (2, 3, 1001), (2, 151_936)], ids=str)
def test_categorical_draws_what_jax_draws(shape, rng):
    key, logits = gf.random.key(9), rng.normal(size=shape).astype("f4")
    logits[..., 0] = -np.inf
    assert same(gf.random.categorical(key, logits), jax.random.categorical(key, logits))


def test_splitting_keeps_the_stream(small_device, rng):
    key, logits, chances = gf.random.key(3), rng.normal(size=(500, 99)).astype("f4"), rng.random(99).astype("f4")
    assert same(gf.random.bits(key, 50_001, device=small_device), jax.random.bits(key, (50_001,)))
    assert same(gf.random.categorical(key, logits, device=small_device), jax.random.categorical(key, logits))
    assert same(
        gf.random.bernoulli(key, chances, (500, 99), device=small_device), jax.random.bernoulli(key, chances, (500, 99))
    )


def test_a_key_in_a_tensor_is_read_at_each_replay():
    key, recorder = gf.zeros(2, "u32"), gf.CommandRecorder()
    values, graph = gf.random.uniform(key, 5, recorder=recorder), recorder.capture()
    for seed in (1, 2):
        key.write(gf.random.key(seed))
        graph.replay()
        assert same(values, jax.random.uniform(jax.random.PRNGKey(seed), (5,)))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda key: gf.random.bits(key, (65536, 65536)), "at most 2³² − 1"),
        (lambda key: gf.random.normal(key, -1), "at least 0"),
        (lambda key: gf.random.bits([1, 2, 3]), r"key must have shape \(2,\)"),
        (lambda key: gf.random.key(2**64), "seed"),
        (lambda key: gf.random.key(1.5), "seed must be an integer"),
        (lambda key: gf.random.bernoulli(key, 1.5), "p must be from 0 to 1"),
        (lambda key: gf.random.uniform(key, 1, 2, 1), "maxval must be at least 2"),
    ],
)
def test_errors(call, words):
    with pytest.raises(gf.Error, match=words):
        call(gf.random.key(0))
