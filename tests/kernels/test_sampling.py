import dataclasses

import jax
import numpy as np
import pytest
import scipy.stats
import torch
import transformers

import gpuffn as gf
from gpuffn.engine.runner import Runner
from gpuffn.kernels.logits import EDIT_FIELDS, LOGPROB_FIELDS, record_edits, record_logprobs, record_masks
from gpuffn.kernels.sampling import ALL_FILTERS, NO_FILTERS, NO_TOKEN, Filters, Sampling, filters_for, record_sampling
from gpuffn.runtime.adapter_info import AdapterInfo
from gpuffn.verify import steps
from tests.support import set_family
from tests.support.tiny_models import tiny_model


@dataclasses.dataclass(frozen=True)
class Options(Sampling):
    repetition_penalty: float = 1.0


def step(logits, each, seen=(0,), device=None, filters=None):
    """The tokens and the dispatches of one step. Row r has options `each[r]` and draw r."""
    device, count, vocabulary = device or gf.default_device(), len(each), logits.shape[-1]
    words = np.frombuffer(b"".join(options.words(row) for row, options in enumerate(each)), np.uint32)
    edits = [
        (row, token, o.repetition_penalty, 0)
        for row, o in enumerate(each)
        for token in seen
        if o.repetition_penalty != 1
    ]
    rows, tokens = (
        gf.tensor(np.broadcast_to(logits, (count, vocabulary)), device=device),
        gf.zeros(count, "u32", device=device),
    )
    with gf.CommandRecorder(device) as recorder:
        record_edits(
            recorder, rows, gf.tensor(np.array(edits, EDIT_FIELDS).view(np.uint32).reshape(-1, 4), device=device)
        )
    with gf.CommandRecorder(device) as recorder:
        settings = gf.tensor(words.reshape(count, -1), device=device)
        record_sampling(recorder, rows, settings, tokens, filters or filters_for(device, vocabulary, each))
    return tokens.numpy().tolist(), recorder.get_stats().dispatches


def draw(logits, options, count, seen=(0,)):
    return np.array(step(logits, [options] * count, seen, filters=ALL_FILTERS)[0])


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
        Options(1.0),
        Options(2.0, top_k=7),
        Options(0.7, top_p=0.8),
        Options(1.5, min_p=0.2),
        Options(1.3, top_k=30, top_p=0.9, min_p=0.05, repetition_penalty=1.7, seed=-3),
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
    assert draw(np.zeros(vocabulary), Options(1.0), 3000).tolist() == expected
    assert draw(np.eye(vocabulary), Options(), vocabulary).tolist() == list(range(vocabulary))


@pytest.mark.parametrize(
    "options", [Options(), Options(5.0, top_k=1), Options(5.0, top_p=0.0), Options(5.0, min_p=1.0), Options(1e-30)]
)
def test_the_largest_of_151_936_comes_last(options, schedules):
    assert draw(np.linspace(-1, 1, 151_936), options, 1).tolist() == [151_935]


def test_the_largest_vocabulary_with_every_filter(schedules):
    logits = np.zeros(1 << 20)
    logits[-2:] = 30, 31
    assert draw(logits, Options(1.0, top_k=5000, top_p=0.5, repetition_penalty=1.1), 1).tolist() == [(1 << 20) - 1]


def test_ties_go_to_the_first_and_the_penalty_applies_to_greedy():
    logits = np.array([-np.inf, 2, -1, 2, 1.5])
    assert draw(logits, Options(), 1).tolist() == [1]
    assert draw(logits, Options(repetition_penalty=2.0), 1, seen=[1, 3]).tolist() == [4]


KINDS = [
    Options(),
    Options(top_k=3, top_p=0.5, repetition_penalty=3.0),
    Options(1.0, seed=1),
    Options(1.5, min_p=0.2, seed=2),
    Options(4.0, top_k=7, seed=3),
    Options(3.0, top_k=1500, seed=4),
    Options(1.0, top_k=10**6, seed=5),
    Options(2.0, top_p=0.3, seed=6),
    Options(1.3, top_k=30, top_p=0.6, min_p=0.05, repetition_penalty=1.7, seed=7),
]


def oracle_token(logits, options, number, seen=(0,)):
    """JAX's draw from what transformers' filters leave."""
    if not options.temperature:
        return exact_chances(logits, Options(1.0, repetition_penalty=options.repetition_penalty), seen).argmax()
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
    kinds = {3: Options(9.0, top_k=3), 4: Options(9.0, top_p=0.45), 2: Options(9.0, top_k=5, top_p=0.3)}
    for kept, options in kinds.items():
        assert set(step(logits, [options] * 24)[0]) == set(best[:kept])


def test_ties_across_slices(schedules):
    logits = np.zeros((len(BORDERS), 4099))
    for row in range(len(BORDERS)):
        logits[row, BORDERS[row:]] = 1
    assert step(logits, [Options()] * len(BORDERS))[0] == BORDERS
    for options in Options(1.0, top_k=2), Options(1.0, top_p=1e-4), Options(1.0, min_p=1.0):
        assert set(step(logits[0], [options] * 48)[0]) == set(BORDERS)


@pytest.mark.parametrize(("vocabulary", "top"), [(37, 37), (1031, 0), (70_001, 20)])
def test_log_probabilities_and_the_likeliest(vocabulary, top, schedules, rng):
    logits = np.round(4 * rng.normal(size=(3, vocabulary)), 1).astype(np.float32)  # with ties
    logits[0, 5], logits[1, 3::256] = -np.inf, 30  # one lane has all the winners
    logits[2, 4096:20_000] = -np.inf  # whole slices are banned
    settings = gf.tensor(
        [np.frombuffer(Sampling().words(0, target), np.uint32) for target in (NO_TOKEN, 7, vocabulary - 1)]
    )
    results = gf.zeros((3, 2 * top + 2), "u32")
    with gf.CommandRecorder() as recorder:
        record_logprobs(recorder, gf.tensor(logits), settings, gf.tensor([2, 2, 2], "u32"), results)
    got = results.numpy().view(LOGPROB_FIELDS)
    tokens = np.column_stack([[2, 7, vocabulary - 1], np.argsort(-logits, kind="stable")[:, :top]])
    assert got["token"].tolist() == tokens.tolist()
    expected = np.take_along_axis(torch.tensor(logits).double().log_softmax(-1).numpy(), tokens, 1)
    np.testing.assert_allclose(got["logprob"], expected, atol=1e-4)


def test_masks_over_the_binding_limit(small_device, rng):
    logits, allowed = rng.normal(size=(5, 4099)).astype(np.float32), rng.random((5, 4128)) < 0.5
    rows, masks = (
        gf.tensor(each, device=small_device) for each in (logits, np.packbits(allowed, 1, "little").view("u4"))
    )
    with gf.CommandRecorder(small_device) as recorder:
        record_masks(recorder, rows, masks)
    assert np.array_equal(rows, np.where(allowed[:, :4099], logits, -np.inf))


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
    for rows, filters in [([0, 1, 2, 3], NO_FILTERS), ([1, 4], Filters(True, False)), ([4, 0, 7], ALL_FILTERS)]:
        assert filters_for(gf.default_device(), 5003, [KINDS[row] for row in rows]) == filters


@pytest.mark.parametrize("options", [None, *KINDS])
def test_the_benchmarks_case_checks_each_kind(options, device, schedules):
    assert steps.sampling(device, 5003, options).nbytes == 4 * 5003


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
        model, recorded, record = gf.load(tmp_path, context=32), [], Runner.record
        pool = model.engine.runner.graphs.pool
        planned = set(pool.free)
        monkeypatch.setattr(
            Runner, "record", lambda *given: recorded.append((given[1].is_decode, given[2])) or record(*given)
        )

        alone = [model.generate([5, 6], **options).tokens for options in each]
        assert sorted(recorded) == [(False, False), (False, True), (True, False), (True, True)]
        assert set(pool.free) == planned
        for options, tokens in zip(KINDS, alone, strict=True):
            logits = model.logits([5, 6, *tokens[:-1]])[1:].astype(float)
            assert tokens == [oracle_token(row, options, n, [5, 6, *tokens[:n]]) for n, row in enumerate(logits)]

        monkeypatch.setattr(Runner, "record", record)
        each[4]["logits_hook"] = lambda history, logits: logits
        assert [result.tokens for result in model.generate_batch([[5, 6]] * len(each), each=each, max_batch=3)] == alone
