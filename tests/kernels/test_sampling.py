import jax
import numpy as np
import pytest
import scipy.stats
import torch
import transformers

import gpuffn as gf
from gpuffn.ops.places import Places
from gpuffn.ops.sampling import Sampler, Sampling


def draw(logits, options, count, seen=(0,)):
    """`count` draws, each in a slot of its own."""
    sampler = Sampler(gf.default_device(), count, logits.shape[-1])
    for slot in range(count if options.repetition_penalty != 1 else 0):
        sampler.begin(slot, seen)
    places = Places(gf.tensor([(0, slot, 0, 0) for slot in range(count)], "u32"), count, range(1), range(count))
    with gf.CommandRecorder() as recorder:
        settings = gf.tensor([options.words(number) for number in range(count)])
        sampler.record(recorder, gf.tensor(np.broadcast_to(logits, (count, logits.shape[-1]))), places, settings)
    return sampler.tokens.numpy()


def exact_chances(logits, options, seen):
    steps = [
        transformers.RepetitionPenaltyLogitsProcessor(options.repetition_penalty),
        transformers.TemperatureLogitsWarper(options.temperature),
    ]
    steps += [transformers.TopKLogitsWarper(options.top_k or len(logits)), transformers.TopPLogitsWarper(options.top_p)]
    steps += [transformers.MinPLogitsWarper(options.min_p)]
    return (
        transformers.LogitsProcessorList(steps)(torch.tensor([seen]), torch.tensor(logits[None])).softmax(-1)[0].numpy()
    )


@pytest.mark.parametrize(
    "options",
    [
        Sampling(1.0),
        Sampling(2.0, top_k=7),
        Sampling(0.7, top_p=0.8),
        Sampling(1.5, min_p=0.2),
        Sampling(1.3, top_k=30, top_p=0.9, min_p=0.05, repetition_penalty=1.7, seed=-3),
    ],
    ids=["plain", "top-k", "top-p", "min-p", "all"],
)
def test_frequencies_match_the_exact_distribution(options, rng):
    logits = 2 * rng.normal(size=301) - 3
    logits[17] = -np.inf
    seen = [*np.argsort(logits)[-9::2].tolist(), 300]
    chances = exact_chances(logits, options, seen)
    counts = np.bincount(draw(logits, options, 3000, seen), minlength=301)
    assert not counts[chances == 0].any()
    assert counts[chances > 0.005].all()
    common = chances > 0.003
    observed, expected = ([*each[common], each[~common].sum()] for each in (counts, 3000 * chances))
    last = None if expected[-1] else -1
    assert scipy.stats.chisquare(observed[:last], expected[:last]).pvalue > 0.001


@pytest.mark.parametrize("vocabulary", [37, 301])
def test_each_draw_is_jaxs_and_every_token_can_win(vocabulary):
    keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.PRNGKey(0), np.arange(3000))
    expected = jax.vmap(lambda key: jax.random.categorical(key, np.zeros(vocabulary)))(keys).tolist()
    assert len(set(expected)) == vocabulary
    assert draw(np.zeros(vocabulary), Sampling(1.0), 3000).tolist() == expected
    assert draw(np.eye(vocabulary), Sampling(), vocabulary).tolist() == list(range(vocabulary))


@pytest.mark.parametrize(
    "options", [Sampling(), Sampling(5.0, top_k=1), Sampling(5.0, top_p=0.0), Sampling(5.0, min_p=1.0), Sampling(1e-30)]
)
def test_the_largest_of_151_936_comes_last(options):
    assert draw(np.linspace(-1, 1, 151_936), options, 1).tolist() == [151_935]


def test_the_largest_vocabulary_with_every_filter():
    logits = np.zeros(1 << 20)
    logits[-2:] = 30, 31
    assert draw(logits, Sampling(1.0, top_k=5000, top_p=0.5, repetition_penalty=1.1), 1).tolist() == [(1 << 20) - 1]


def test_ties_go_to_the_first_and_the_penalty_applies_to_greedy():
    logits = np.array([-np.inf, 2, -1, 2, 1.5])
    assert draw(logits, Sampling(), 1).tolist() == [1]
    assert draw(logits, Sampling(repetition_penalty=2.0), 1, seen=[1, 3]).tolist() == [4]
