import dataclasses

import jax
import numpy as np
import pytest
import scipy.stats
import torch
import transformers

import gpuffn as gf
from gpuffn.engine.runner import Runner
from gpuffn.kernels.positions import Positions
from gpuffn.kernels.sampling import ALL_FILTERS, NO_FILTERS, NO_TOKEN, Filters, Sampler, Sampling
from gpuffn.runtime.adapters import AdapterInfo
from gpuffn.verify import kernels
from tests.support import set_family
from tests.support.tiny_models import tiny_model


def draw(logits, options, count, seen=(0,)):
    """`count` draws, each in a slot of its own."""
    sampler = Sampler(gf.default_device(), count, logits.shape[-1])
    for slot in range(count if options.repetition_penalty != 1 else 0):
        sampler.begin(slot, seen)
    positions = Positions(gf.tensor([(0, slot, 0, 0) for slot in range(count)], "u32"), count, range(1), range(count))
    with gf.CommandRecorder() as recorder:
        settings = gf.tensor([options.words(number) for number in range(count)])
        sampler.record(recorder, gf.tensor(np.broadcast_to(logits, (count, logits.shape[-1]))), positions, settings)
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
def test_the_largest_of_151_936_comes_last(options, schedules):
    assert draw(np.linspace(-1, 1, 151_936), options, 1).tolist() == [151_935]


def test_the_largest_vocabulary_with_every_filter(schedules):
    logits = np.zeros(1 << 20)
    logits[-2:] = 30, 31
    assert draw(logits, Sampling(1.0, top_k=5000, top_p=0.5, repetition_penalty=1.1), 1).tolist() == [(1 << 20) - 1]


def test_ties_go_to_the_first_and_the_penalty_applies_to_greedy():
    logits = np.array([-np.inf, 2, -1, 2, 1.5])
    assert draw(logits, Sampling(), 1).tolist() == [1]
    assert draw(logits, Sampling(repetition_penalty=2.0), 1, seen=[1, 3]).tolist() == [4]


KINDS = [
    Sampling(),
    Sampling(top_k=3, top_p=0.5, repetition_penalty=3.0),
    Sampling(1.0, seed=1),
    Sampling(1.5, min_p=0.2, seed=2),
    Sampling(4.0, top_k=7, seed=3),
    Sampling(3.0, top_k=1500, seed=4),
    Sampling(1.0, top_k=10**6, seed=5),
    Sampling(2.0, top_p=0.3, seed=6),
    Sampling(1.3, top_k=30, top_p=0.6, min_p=0.05, repetition_penalty=1.7, seed=7),
]


def step(logits, each, seen=(0,), device=None, filters=None):
    """The tokens and the dispatches of one step. Row r has options `each[r]` and draw r, and slots are reversed."""
    device, count = device or gf.default_device(), len(each)
    sampler, words = Sampler(device, count, logits.shape[-1]), np.array([o.words(r) for r, o in enumerate(each)])
    for slot in range(count):
        sampler.begin(slot, seen)
    table = gf.tensor([(0, slot, 0, 0) for slot in reversed(range(count))], "u32", device=device)
    with gf.CommandRecorder(device) as recorder:
        rows = gf.tensor(np.broadcast_to(logits, (count, logits.shape[-1])), device=device)
        positions, settings = Positions(table, count, range(1), range(count)), gf.tensor(words, device=device)
        sampler.record(recorder, rows, positions, settings, filters or sampler.filters_for(words))
    return sampler.tokens.numpy()[::-1].tolist(), recorder.get_stats().dispatches


def oracle_token(logits, options, number, seen=(0,)):
    """JAX's draw from what transformers' filters leave."""
    if not options.temperature:
        return exact_chances(logits, Sampling(1.0, repetition_penalty=options.repetition_penalty), seen).argmax()
    with np.errstate(divide="ignore"):
        filtered = np.log(exact_chances(logits, options, seen))
    return int(jax.random.categorical(jax.random.fold_in(jax.random.PRNGKey(options.seed), number), filtered))


@pytest.fixture
def sliced(device, monkeypatch):
    set_family(monkeypatch, device, "hardware")


@pytest.mark.parametrize("vocabulary", [2048, 2049, 4096, 5003, 135_001])
def test_rows_of_every_kind_in_one_batch_draw_as_the_oracle(vocabulary, schedules, rng):
    each = KINDS * (3 if vocabulary < 10_000 else 1)
    logits = (2 * rng.normal(size=(len(each), vocabulary)) - 3).astype(np.float32).astype(float)
    logits[1::3, :2048] -= np.inf if vocabulary > 2049 else 0  # a whole slice is banned
    seen = [*logits.argmax(-1).tolist(), vocabulary - 1]
    expected = [oracle_token(logits[row], options, row, seen) for row, options in enumerate(each)]
    assert step(logits, each, seen)[0] == expected


@pytest.mark.parametrize("options", KINDS)
def test_a_row_draws_the_same_whatever_filters_its_neighbours_need(options, sliced, rng):
    logits = rng.normal(size=4500).astype(np.float32).astype(float)
    expected = [oracle_token(logits, options, row) for row in range(4)]
    assert step(logits, [options] * 4)[0] == step(logits, [options] * 4, filters=ALL_FILTERS)[0] == expected


BORDERS = [0, 1023, 1024, 2047, 2048, 4095, 4096, 4098]


@pytest.mark.parametrize("spacing", [1, 1 << 5, 1 << 10, 1 << 15, 1 << 21])
@pytest.mark.parametrize("start", [0.01, -0.01])
def test_a_floor_is_exact_in_every_digit(start, spacing, schedules, rng):
    """Eight logits, `spacing` floats apart, are about equally likely, and every other is banned."""
    logits = np.full(4099, -np.inf)
    logits[rng.permutation(BORDERS)] = (np.float32(start).view("i4") + np.arange(8, dtype="i4") * spacing).view("f4")
    best = np.argsort(-logits).tolist()
    kinds = {3: Sampling(9.0, top_k=3), 4: Sampling(9.0, top_p=0.45), 2: Sampling(9.0, top_k=5, top_p=0.3)}
    for kept, options in kinds.items():
        assert set(step(logits, [options] * 24)[0]) == set(best[:kept])


def test_ties_across_slices(schedules):
    logits = np.zeros((len(BORDERS), 4099))
    for row in range(len(BORDERS)):
        logits[row, BORDERS[row:]] = 1
    assert step(logits, [Sampling()] * len(BORDERS))[0] == BORDERS
    for options in Sampling(1.0, top_k=2), Sampling(1.0, top_p=1e-4), Sampling(1.0, min_p=1.0):
        assert set(step(logits[0], [options] * 48)[0]) == set(BORDERS)


def test_a_winner_is_penalized_in_the_next_step(schedules):
    logits, sampler = np.zeros(4099), Sampler(gf.default_device(), 2, 4099)
    logits[[4098, 5, 2048]] = 4, 3.5, 3
    positions = Positions(gf.tensor([(0, 1, 0, 0)], "u32"), 1, range(1), range(2))
    for expected in (4098, 5, 2048, 4098):
        with gf.CommandRecorder() as recorder:
            sampler.record(recorder, gf.tensor(logits), positions, gf.tensor(Sampling(repetition_penalty=2.0).words(0)))
        assert sampler.tokens.numpy().tolist() == [0, expected]


@pytest.mark.parametrize("value", [np.nan, -np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("stride", [1, 1000])
def test_logits_that_are_not_finite_give_no_token_and_spare_other_rows(value, stride, schedules, rng):
    logits = rng.normal(size=(2 * len(KINDS), 4099)).astype(np.float32).astype(float)
    logits[len(KINDS) :, ::stride] = value
    tokens = step(logits, KINDS * 2)[0]
    assert tokens[: len(KINDS)] == [oracle_token(logits[row], options, row) for row, options in enumerate(KINDS)]
    has_none = not np.isfinite(logits[-1].max())
    assert all(token == NO_TOKEN if has_none else token < 4099 and token % stride for token in tokens[len(KINDS) :])
    assert step(logits, KINDS * 2)[0] == tokens


@pytest.mark.parametrize("vocabulary", [4099, 16_001])
def test_small_bindings(vocabulary, small_device, monkeypatch, rng):
    set_family(monkeypatch, small_device, "hardware")
    logits = rng.normal(size=(len(KINDS), vocabulary)).astype(np.float32).astype(float)
    tokens, dispatches = step(logits, KINDS, device=small_device)
    assert tokens == [oracle_token(logits[row], options, row) for row, options in enumerate(KINDS)]
    assert dispatches[0].workgroups[0] > 1


@pytest.mark.parametrize(
    ("options", "passes"), [(KINDS[1], 2), (KINDS[2], 2), (KINDS[3], 2), (KINDS[4], 5), (KINDS[7], 5), (KINDS[8], 8)]
)
def test_a_large_vocabulary_takes_many_workgroups_and_only_the_passes_it_needs(options, passes, schedules):
    grids = [each.workgroups for each in step(np.zeros(128_256), [options])[1]]
    assert grids == [(63, 1, 1)] * (passes if schedules == "hardware" else 0) + [(1, 1, 1)]


def test_the_filters_of_a_step_are_those_of_any_row(sliced):
    sampler = Sampler(gf.default_device(), 1, 5003)
    for rows, filters in [([0, 1, 2, 3], NO_FILTERS), ([1, 4], Filters(True, False)), ([4, 0, 7], ALL_FILTERS)]:
        assert sampler.filters_for(np.array([KINDS[row].words(0) for row in rows])) == filters


@pytest.mark.parametrize("options", [None, *KINDS])
def test_the_benchmarks_case_checks_each_kind(options, device, schedules):
    assert kernels.sampling(device, 5003, options).nbytes == 4 * 5003


class TestInAModel:
    @pytest.fixture
    def poison_and_guards(self):
        """Turned off: it replaces the pool, which is under test here."""

    def test_every_kind_shares_the_models_graphs_and_the_planned_memory(self, device, monkeypatch, tmp_path):
        tiny_model("llama", tmp_path, vocab_size=4500)
        each = [
            dataclasses.asdict(options) | {"max_tokens": 3 + row, "ignore_eos": True}
            for row, options in enumerate(KINDS)
        ]
        set_family(monkeypatch, device, "hardware")
        monkeypatch.setattr(AdapterInfo, "is_software", False)  # for the device that plans
        model, recorded, record = gf.load(tmp_path, context=32), [], Runner.record_decode
        pool = model.scheduler.runner.pool
        planned = set(pool.free)
        monkeypatch.setattr(Runner, "record_decode", lambda *given: recorded.append(given[3:]) or record(*given))

        alone = [model.generate([5, 6], **options).tokens for options in each]
        assert [sample for forward, sample in recorded if forward] == [NO_FILTERS, None]
        assert len(recorded) == 2 + 3
        assert set(pool.free) == planned
        for options, tokens in zip(KINDS, alone, strict=True):
            logits = model.logits([5, 6, *tokens[:-1]])[1:].astype(float)
            assert tokens == [oracle_token(row, options, n, [5, 6, *tokens[:n]]) for n, row in enumerate(logits)]

        monkeypatch.setattr(Runner, "record_decode", record)
        each[4]["logits_hook"] = lambda history, logits: logits
        assert [result.tokens for result in model.generate_batch([[5, 6]] * len(each), each=each, max_batch=3)] == alone
