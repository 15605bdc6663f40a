"""Several LoRAs on one base: each request gives what its LoRA gives alone, and finds no other LoRA's cache."""

import functools
import gc
import itertools
import shutil

import numpy as np
import pytest

import gpuffn as gf
from gpuffn.engine.request import Scoring
from gpuffn.io.loader import Loader
from gpuffn.llm import loading
from gpuffn.llm.loading import LoadOptions, checked_plan, load_for
from tests.llm.test_repeatable import integers, next_logits  # noqa: F401 (a fixture)
from tests.llm.test_scheduler import MODELS, roomy
from tests.llm.test_sharing import SECRET, SYSTEM, anonymous
from tests.support import assert_close, relative_error
from tests.support.loras import with_peft
from tests.support.tiny_encoders import tiny_embedder
from tests.support.tiny_models import edit_json, oracle_logits

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
IDS = np.random.default_rng(0).integers(0, 256, 70).tolist()
CONFIGS = {
    "all": {},
    "wide": {"r": 18, "target_modules": ["q_proj", "v_proj", "down_proj"]},
    "head": {"r": 3, "target_modules": ["up_proj", "lm_head"]},
}
GREEDY = {"temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def adapted(tiny, tmp_path_factory):
    """adapted(name) gives a base's folder, its LoRAs' folders, and PEFT's model for each of them and for None."""

    @functools.cache
    def make(name):
        folder, base = tiny(name)
        paths = {lora: tmp_path_factory.mktemp(lora) for lora in CONFIGS}
        oracles = {lora: with_peft(base, paths[lora], **config) for lora, config in CONFIGS.items()}
        return folder, paths, oracles | {None: base}

    return make


@pytest.fixture(scope="module")
def mixed(adapted):
    folder, paths, _ = adapted("llama")
    return gf.load(folder, lora=paths)


def assert_batch_is_pefts(model, oracles, count):
    rng = np.random.default_rng(1)
    names = list(itertools.islice(itertools.cycle(oracles), count))
    prompts = [IDS[: rng.integers(1, 40)] for _ in names]  # Each starts as all the others do.
    each = [{"lora": name, "seed": seed, "max_tokens": 2 + seed % 4} for seed, name in enumerate(names)]
    seen = [[] for _ in names]
    for own, rows in zip(each, seen, strict=True):
        own["logits_hook"] = lambda _, row, rows=rows: rows.append(row.copy())
    done = model.generate_batch(prompts, each=each, max_batch=count, temperature=1, ignore_eos=True, progress=False)
    for name, prompt, completion, rows in zip(names, prompts, done, seen, strict=True):
        expected = oracle_logits(oracles[name], prompt + completion.tokens[:-1])
        assert_close(rows, expected[len(prompt) - 1 :], 3e-3)


def test_each_request_of_a_batch_gives_what_peft_gives(mixed, adapted):
    oracles = adapted("llama")[2]
    for one, other in itertools.combinations(oracles.values(), 2):
        assert relative_error(oracle_logits(one, IDS), oracle_logits(other, IDS)) > 0.02
    assert_batch_is_pefts(mixed, oracles, 12)


def test_a_recurrent_state_is_saved_for_each_lora_apart(adapted):
    folder, paths, oracles = adapted("qwen3.5")
    model = gf.load(folder, lora=paths)
    for name, expected_cached in [("all", 0), ("head", 0), ("all", 16)]:
        logits, cached = next_logits(model, IDS[:17], lora=name)
        assert cached == expected_cached
        assert_close(logits, oracle_logits(oracles[name], IDS[:17])[-1], 3e-3)


def test_logits_and_scores(mixed, adapted):
    expected = oracle_logits(adapted("llama")[2]["head"], IDS[:30])
    assert_close(mixed.logits(IDS[:30], lora="head"), expected, 3e-3)
    logprobs = expected - np.log(np.exp(expected).sum(-1, keepdims=True))
    total = logprobs[np.arange(9, 29), IDS[10:30]].sum()
    assert mixed.score(IDS[:10], [IDS[10:30]], lora="head") == pytest.approx([total], rel=3e-3)


def test_one_prompt_is_cached_for_each_lora_apart(mixed):
    def cached():
        names = [None, *mixed.loras]
        return [
            mixed.generate(IDS[:33], max_tokens=1, cache_salt="all", lora=name).stats.cached_tokens for name in names
        ]

    assert cached() == [0] * 4
    assert cached() == [32] * 4


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("together", [False, True])
def test_strangers_with_other_loras_share_nothing(name, together):
    machine = roomy(name)
    requests = [anonymous([*SYSTEM, *SECRET]) for _ in range(4)]
    for request, lora in zip(requests, [None, "a", "b", "a"], strict=True):
        request.lora = lora
    for group in [requests] if together else [[each] for each in requests]:
        machine.run(*group)
    chunks = [chunk for step in machine.steps for chunk in step]
    starts = [min(chunk.start for chunk in chunks if chunk.request is request) for request in requests]
    assert starts[:3] == [0, 0, 0]
    assert starts[3] > len(SYSTEM)


@pytest.mark.large
def test_a_prompt_gets_the_same_bits_beside_any_others(integers, adapted):  # noqa: F811
    folder, paths, _ = adapted("llama")
    options = LoadOptions("q8_0", 1024, lora=paths["all"], loras={name: paths[name] for name in ("wide", "head")})
    model = load_for(lambda _: None, folder, options, None, False)
    assert model.engine.runner.has_stages
    names = ["wide", None, "head"]
    alone = [next_logits(model, IDS, lora=name, cache_salt="alone")[0] for name in names]
    for length in (4, 21, 70):
        model.generate_batch([IDS[:length]] * 3, each=[{"lora": name} for name in names], max_tokens=1, progress=False)
    for name, expected in zip(names, alone, strict=True):
        logits, cached = next_logits(model, IDS, lora=name)
        assert cached == 69
        assert np.array_equal(logits, expected)


def test_a_named_lora_takes_the_place_of_the_single_one_and_of_its_template(adapted, tmp_path):
    folder, paths, oracles = adapted("llama")
    single = shutil.copytree(paths["all"], tmp_path / "single")
    templated = shutil.copytree(paths["head"], tmp_path / "templated")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(folder / name, single)
    edit_json(single / "tokenizer_config.json", chat_template="{{ messages[0].content }}!")
    (templated / "chat_template.jinja").write_text("{{ messages[0].content }}??")
    loras = {"wide": paths["wide"], "head": templated}
    model = load_for(lambda _: None, folder, LoadOptions(lora=single, loras=loras), None, False)
    assert_batch_is_pefts(model, {None: oracles["all"], "wide": oracles["wide"], "head": oracles["head"]}, 3)

    chat = [{"role": "user", "content": "Hi"}]
    texts = {
        name: model.tokenizer_for(name).decode(model.prepare(chat, {"lora": name}).history) for name in (None, "head")
    }
    assert texts == {None: "Hi!", "head": "Hi??"}
    assert model.prepare(chat, {"lora": "wide"}).history == gf.load_tokenizer(folder).encode_chat(chat)
    plan = checked_plan(folder, LoadOptions(lora=single, loras=loras, chat_template="{{ messages[0].content }}."), None)
    for name in (None, *loras):
        tokenizer = plan.checkpoint_for(name).tokenizer
        assert tokenizer.decode(tokenizer.encode_chat(chat)) == "Hi."


def test_drafts_leave_the_text_as_it_is(mixed, adapted):
    folder, paths, _ = adapted("llama")
    drafting = gf.load(folder, lora=paths, draft=folder)
    options = {"each": [{"lora": "head"}, {"lora": "all"}], "max_tokens": 8, "progress": False, **GREEDY}
    plain, drafted = (model.generate_batch([IDS[:5]] * 2, **options) for model in (mixed, drafting))
    assert [each.tokens for each in drafted] == [each.tokens for each in plain]
    assert all(each.stats.drafted_tokens for each in drafted)


def test_what_a_step_dispatches(mixed, adapted):
    folder, paths, _ = adapted("llama")

    def dispatches(model, has_loras):
        runner = model.engine.runner
        runner.grow(dict.fromkeys(runner.cache.sizes, 1))
        with runner.graphs.recorder() as recorder:
            runner.record(runner.shape(8, 8, 8, 8)._replace(has_loras=has_loras), draws=True)
            commands = [(each.label, each.pipeline, each.grid) for each in recorder.commands]
            recorder.abort()
        return commands

    assert dispatches(mixed, False) == dispatches(gf.load(folder), False)
    four = gf.load(folder, lora=dict.fromkeys("abcd", paths["all"]))
    single = dispatches(gf.load(folder, lora=paths["all"]), False)
    assert [(label, grid) for label, _, grid in dispatches(four, True)] == [(label, grid) for label, _, grid in single]


def test_an_unknown_name_fails_only_its_own_request(mixed):
    assert mixed.loras == list(CONFIGS)
    for name in ("other", "", ["all"]):
        with pytest.raises(gf.ArgumentError, match="lora must be one of 'all', 'wide', 'head'"):
            mixed.generate(IDS, lora=name)
    stray = Scoring(IDS[:5], 1)
    stray.lora = "other"
    mixed.engine.submit(stray)
    assert mixed.generate(IDS[:1], lora="all", max_tokens=2, **GREEDY).finish_reason == "length"
    assert isinstance(stray.error, gf.ArgumentError)


def test_the_plan_holds_the_loras(adapted, device):
    folder, paths, _ = adapted("llama")
    assert gf.estimate_memory(folder, lora=paths).weights > gf.estimate_memory(folder, lora=paths["all"]).weights
    gf.load(folder, context=64, lora=paths).close()  # The first load checks the adapter.
    planned = checked_plan(folder, LoadOptions(loras=paths), device).estimate(64)
    gc.collect()  # Earlier tests may have left models in tracebacks.
    before = device.allocated_bytes
    model = gf.load(folder, context=64, lora=paths)
    assert device.allocated_bytes - before == planned.weights
    model.generate(IDS[:60], lora="head", max_tokens=2)
    assert device.allocated_bytes - before == pytest.approx(planned.total, rel=0.05)
    assert sum(each.nbytes for each in model.engine.runner.graphs.pool.free) == sum(model.plan.scratch_sizes(64))


def test_a_checked_plan_finds_faults_from_the_headers(adapted, tiny, tmp_path, monkeypatch):
    folder, paths, _ = adapted("llama")
    tiny_embedder("bert", tmp_path)
    monkeypatch.delattr(Loader, "filled")
    monkeypatch.delattr(loading, "prove")
    assert not checked_plan(str(tmp_path), LoadOptions(), None).checkpoint.generates
    for source, options, words in [
        (folder, LoadOptions(loras={"other": adapted("qwen3.5")[1]["all"]}), "does not fit"),
        (folder, LoadOptions(loras={"": paths["all"]}), "dict from names"),
        (folder, LoadOptions(draft=tiny("qwen3.5")[0]), "wound back"),
        (folder, LoadOptions(chat_template="{% if %}"), "template"),
        (folder, LoadOptions(context=0), "context"),
        (folder, LoadOptions(gpu_memory=1000), "does not fit 1,000 bytes"),
        (tmp_path, LoadOptions(loras=paths), "embeds or reranks"),
    ]:
        with pytest.raises(gf.Error, match=words):
            checked_plan(source, options, None)
