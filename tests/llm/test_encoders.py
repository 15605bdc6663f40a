"""Embedding and reranking, against sentence-transformers and llama.cpp."""

import json
import threading

import numpy as np
import pytest
import sentence_transformers as st
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as some

import gpuffn as gf
from gpuffn.export.writer import write_gguf
from tests.support import MINILM, assert_close, llama_cpp, run_cli, set_family
from tests.support.tiny_encoders import save_body, tiny_embedder, tiny_reranker
from tests.support.tiny_models import edit_json

SHORT = ["the sea in winter", "a", "The cat, 42 times over: why?", "winter " * 4 + "cat"]
TEXTS = [
    "The sea turns grey in winter.",
    "",
    "  Où est la bibliothèque ?\n",
    "東京は日本の首都です。 Привет, мир! 🦩",
    "A lighthouse gathers the light of one lamp into a narrow beam. " * 5,
]
GEMMA = {"use_bidirectional_attention": True, "sliding_window": 4, "dense": [(96, None), (64, None)]}
TINY = {
    "bert": {"modes": "cls"},
    "xlm-roberta": {"normalize": False},
    "qwen3": {"modes": "lasttoken"},
    "gemma3": GEMMA,
}


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    oracle = tiny_embedder("bert", folder := tmp_path_factory.mktemp("bert"))
    return gf.load(folder), oracle


@pytest.mark.parametrize(
    "name",
    [
        MINILM,
        "intfloat/e5-small-v2",
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    ],
)
@pytest.mark.large
def test_real_models_in_both_formats(name, tmp_path):
    model, expected = gf.load(name), st.SentenceTransformer(name).encode(TEXTS)
    vectors = model.embed(TEXTS)
    print(f"{name}: {np.abs(vectors - expected).max():.1e}")
    assert vectors.dtype == np.float32
    assert_close(vectors, expected, 1e-3)
    assert (
        model.tokenizer.encode(TEXTS[3], TEXTS[2])
        == transformers.AutoTokenizer.from_pretrained(name)(*TEXTS[3:1:-1]).input_ids
    )
    if "e5" not in name:
        write_gguf(name, path := tmp_path / "model.gguf", "f32")
        assert_close(gf.load(path).embed(TEXTS), expected, 1e-3)
        unit = expected / np.linalg.norm(expected, axis=1, keepdims=True)
        assert_close(llama_cpp.embeddings(path, TEXTS[:1]), unit[:1], 5e-3)  # its GELU is the tanh form


@pytest.mark.large
def test_the_real_reranker():
    name, query = "cross-encoder/ms-marco-MiniLM-L6-v2", "What colour is the sea in winter?"
    scores, expected = (
        gf.load(name).rerank(query, TEXTS),
        st.CrossEncoder(name).predict([(query, each) for each in TEXTS]),
    )
    print(f"{name}: {np.abs(scores - expected).max():.1e}")
    assert scores.argmax() == 0
    np.testing.assert_allclose(scores, expected, atol=1e-3)


@pytest.mark.parametrize("name", TINY)
def test_each_family_in_both_formats(name, tmp_path):
    oracle = tiny_embedder(name, tmp_path, **TINY[name])
    write_gguf(tmp_path, path := tmp_path / "model.gguf", "f32")
    for model in (gf.load(tmp_path), gf.load(path)):
        assert model.context == 60
        assert_close(model.embed(SHORT, prompt_name="query"), oracle.encode(SHORT, prompt_name="query"), 1e-3)
    if name != "xlm-roberta":  # the real multilingual model has its kind of vocabulary
        assert_close(llama_cpp.embeddings(path, SHORT[:3], "-fa", "off"), oracle.encode(SHORT[:3]), 5e-3)


@pytest.mark.parametrize("name", ["bert", "xlm-roberta"])
def test_rerankers_in_both_formats_and_how_pairs_are_cut(name, tmp_path):
    oracle, documents = tiny_reranker(name, tmp_path), [*SHORT, "the cat " * 15, "in the sea " * 40]
    write_gguf(tmp_path, path := tmp_path / "model.gguf", "f32")
    for model in (gf.load(tmp_path), gf.load(path)):
        for query in ("the cat?", "sea " * 41, "sea " * 200):
            expected = oracle.predict([(query, each) for each in documents])
            assert_close(model.rerank(query, documents, truncate=True), expected, 1e-3)
        with pytest.raises(gf.ArgumentError, match=r"documents\[5\] with the query must fit the model's 64 tokens"):
            model.rerank("cat", documents)
        with pytest.raises(gf.UnsupportedError, match="cannot embed"):
            model.embed(SHORT)


def test_every_pooling_with_a_dense_layer_and_without_the_prompt(tmp_path, schedules):
    modes = "cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"
    oracle = tiny_embedder("bert", tmp_path, modes, [(30, torch.nn.Tanh())], include_prompt=False)
    edit_json(tmp_path / "config_sentence_transformers.json", default_prompt_name="passage")
    assert_close(gf.load(tmp_path).embed(SHORT), oracle.encode(SHORT, prompt_name="passage"), 1e-3)
    with pytest.raises(gf.UnsupportedError, match="dense layers"):
        write_gguf(tmp_path, tmp_path / "model.gguf", "f32")


@given(some.lists(some.text("abc the.!", max_size=40), max_size=12))
def test_a_text_is_the_same_whatever_it_is_packed_with(bert, texts):
    model, oracle = bert
    assert_close(model.embed(texts), oracle.encode(texts).reshape(-1, 64), 1e-3)


def test_many_steps_from_several_threads(bert):
    (model, oracle), texts, results = bert, [f"the cat {index} " * (index % 9) for index in range(300)], []
    threads = [threading.Thread(target=lambda: results.append(model.embed(iter(texts)))) for _ in range(2)]
    for call in (threading.Thread.start, threading.Thread.join):
        list(map(call, threads))
    assert_close(results, [oracle.encode(texts)] * 2, 1e-3)


def test_a_text_longer_than_a_step_and_a_binding(tmp_path, monkeypatch, small_device):
    oracle, text = tiny_embedder("qwen3", tmp_path, max_position_embeddings=400), "the sea in winter. " * 15
    oracle.max_seq_length = 400
    monkeypatch.setattr("gpuffn.llm.encoder.STEP_TOKENS", 64)
    monkeypatch.setattr("gpuffn.llm.encoder_runner.STEP_TOKENS", 64)
    set_family(monkeypatch, small_device, "software")
    assert_close(
        gf.load(tmp_path, context=400, device=small_device).embed(["a", text]), oracle.encode(["a", text]), 1e-3
    )


def test_options(bert):
    (model, oracle), long = bert, "the cat " * 40
    assert_close(model.embed("the cat"), oracle.encode("the cat"), 1e-3)
    assert_close(
        model.embed(SHORT, dimensions=9), oracle.encode(SHORT, truncate_dim=9, normalize_embeddings=True), 1e-3
    )
    assert_close(model.embed([long], truncate=True), oracle.encode([long]), 1e-3)
    assert_close(model.embed([long * 50_000], truncate=True), oracle.encode([long]), 1e-3)
    for call, words in [
        (lambda: model.embed([long * 50_000]), "must fit the model's 60 tokens, got more"),
        (lambda: model.embed(["a", long]), r"texts\[1\] must fit the model's 60 tokens, got 82"),
        (lambda: model.embed(["a", None]), r"texts\[1\] must be text"),
        (lambda: model.embed(["a"], prompt_name="other"), "'query', 'document', 'passage'"),
        (lambda: model.embed(["a"], dimensions=65), "from 1 to 64"),
        (lambda: model.rerank("a", ["b"]), "cannot rerank"),
        (lambda: model.generate("a"), "is an encoder"),
        (lambda: model.chat([{"role": "user", "content": "a"}]), "is an encoder"),
    ]:
        with pytest.raises(gf.Error, match=words):
            call()


def test_what_has_no_pooling_or_another_kind_is_refused(tmp_path, model):
    with pytest.raises(gf.UnsupportedError, match="has no pooling"):
        model.embed(["a"])
    save_body("bert", tmp_path / "bare", transformers.AutoModelForMaskedLM)
    with pytest.raises(gf.UnsupportedError, match="has no pooling"):
        gf.load(tmp_path / "bare").embed(["a"])
    assert "is an encoder" in run_cli("run", tmp_path / "bare", "Hello").stderr
    tiny_reranker("bert", tmp_path / "classifier", labels=3)
    with pytest.raises(gf.UnsupportedError, match="3 labels"):
        gf.load(tmp_path / "classifier")
    tiny_embedder("bert", folder := tmp_path / "other")
    listed = json.loads((folder / "modules.json").read_text())
    (folder / "modules.json").write_text(
        json.dumps([*listed, {"type": "sentence_transformers.models.LSTM", "path": ""}])
    )
    with pytest.raises(gf.UnsupportedError, match="LSTM"):
        gf.load(folder)


def test_memory_follows_the_plan_and_is_freed(tmp_path):
    tiny_embedder("bert", tmp_path)
    device = gf.Device()
    before = device.allocated_bytes
    with gf.load(tmp_path, device=device) as model:
        model.embed(["the cat " * 20] * 100)
        assert device.allocated_bytes - before == pytest.approx(gf.estimate_memory(tmp_path).total, rel=0.1)
    assert device.allocated_bytes - before < 1 << 16
    with pytest.raises(gf.StateError, match="closed"):
        model.embed(["a"])


def test_a_prompt_is_not_closed(folder):
    edit_json(folder / "tokenizer_config.json", add_eos_token=True)
    model = gf.load(folder)
    assert model.tokenizer.encode("ab") == [*model.tokenizer.encode("ab", add_eos=False), model.tokenizer.eos_id]
    assert model.generate("ab", max_tokens=1).stats.prompt_tokens == 2
