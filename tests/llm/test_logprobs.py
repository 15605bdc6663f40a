"""Log-probabilities, scores, perplexity, and OpenAI's penalties."""

import json
import subprocess
from collections import Counter

import numpy as np
import pytest
import scipy.special
import torch
from typer.testing import CliRunner

import gpuffn as gf
from gpuffn.cli import app
from gpuffn.engine.runner import Runner
from tests.support import ROOT, llama_cpp
from tests.support.gguf_writer import write_gguf
from tests.support.tiny_models import oracle_logits, tiny_model

PROMPT = [5, 6, 7, 8]


def oracle_logprobs(oracle, ids):
    return scipy.special.log_softmax(oracle_logits(oracle, ids).astype(float), -1)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 2.0, "top_k": 9, "seed": 1, "frequency_penalty": 1, "logit_bias": {9: 3}},
        {"logits_hook": lambda _, x: -x},
    ],
    ids=["greedy", "penalized", "hook"],
)
def test_logprobs_are_the_models_own(options, model, tiny):
    options |= {"max_tokens": 9, "ignore_eos": True}
    plain, none, five = model.generate_batch([PROMPT] * 3, each=[{}, {"logprobs": 0}, {"logprobs": 5}], **options)
    assert (plain.logprobs, plain.tokens, [each.top for each in none.logprobs]) == (None, five.tokens, [[]] * 9)
    expected = oracle_logprobs(tiny("llama")[1], PROMPT + five.tokens)[3:-1]
    for token, got, row in zip(five.tokens, five.logprobs, expected, strict=True):
        assert (got.token, got.logprob) == (token, pytest.approx(row[token], abs=0.01))
        assert got.top == [(each, pytest.approx(row[each], abs=0.01)) for each in np.argsort(-row)[:5]]


@pytest.mark.parametrize("name", ["llama", "gemma3", "qwen3.5", "phi3 long"])
def test_scores_read_the_context_once(name, tiny, rng, monkeypatch):
    model, context, tokens = gf.load(tiny(name)[0]), rng.integers(250, size=200).tolist(), []
    choices, run = [[1], [2, 3, 4], [], [2, 3, 5, 6], [7] * 20], Runner.run
    monkeypatch.setattr(
        Runner,
        "run",
        lambda self, chunks, *rest: (
            tokens.extend(each for one in chunks for each in one.tokens) or run(self, chunks, *rest)
        ),
    )
    expected = [oracle_logprobs(tiny(name)[1], context + each)[199:][range(len(each)), each].sum() for each in choices]
    assert model.score(context, choices) == pytest.approx(expected, abs=0.01)
    assert len(tokens) == 199 + sum(map(len, choices))


def test_scores_of_text_and_of_answers(model):
    encode, messages = model.tokenizer.encode, [{"role": "user", "content": "Hi"}]
    assert model.score("az", ["q", " b"]) == pytest.approx(model.score(encode("az"), [encode("q"), encode(" b")]))
    assert model.score(messages, ["Yes"]) == pytest.approx(
        model.score(model.tokenizer.encode_chat(messages), [encode("Yes")])
    )
    for arguments, words in [
        (("a", "bc"), "must be a list"),
        (("", ["b"]), "at least one"),
        (("a", ["b" * 256]), r"continuations\[0\]"),
    ]:
        with pytest.raises(gf.Error, match=words):
            model.score(*arguments)


@pytest.mark.parametrize(("presence", "frequency"), [(1.5, 0), (0, 0.7), (-1, 0.3)])
def test_penalties_and_bias_are_openais(presence, frequency, model, tiny):
    ids, bias = list(PROMPT), {5: 2.5, 9: 3.0, 17: -100}
    for _ in range(16):
        logits = torch.tensor(oracle_logits(tiny("llama")[1], ids)[-1])
        for token, count in Counter(ids[4:]).items():
            logits[token] -= presence + frequency * count
        logits[list(bias)] += torch.tensor(list(bias.values()))
        ids.append(int(logits.argmax()))
    options = {"presence_penalty": presence, "frequency_penalty": frequency, "logit_bias": json.loads(json.dumps(bias))}
    assert model.generate(PROMPT, max_tokens=16, ignore_eos=True, **options).tokens == ids[4:]


def test_stop_token_ids(model):
    tokens = model.generate(PROMPT, max_tokens=6, ignore_eos=True).tokens
    stopped = model.generate(PROMPT, stop_token_ids=[tokens[4]], ignore_eos=True, logprobs=0)
    assert (stopped.tokens, stopped.finish_reason) == (tokens[: tokens.index(tokens[4])], "stop")
    assert [each.token for each in stopped.logprobs] == stopped.tokens


def test_perplexity_is_llama_cpps(tmp_path):
    tiny_model("llama", tmp_path)
    path, text = write_gguf(tmp_path, tmp_path / "tiny.gguf"), (ROOT / "README.md").read_text(encoding="utf-8")[:700]
    (tmp_path / "clean.txt").write_bytes(text.encode() + b"\n")
    (tmp_path / "windows.txt").write_bytes((text + "\n").replace("\n", "\r\n").encode("utf-8-sig"))

    def ours(name, *options):
        return CliRunner().invoke(app, ["perplexity", str(path), str(tmp_path / name), *options])

    report = json.loads(ours("clean.txt", "--context", "64", "--json").stdout)
    assert ours("windows.txt", "--context", "64").stdout == f"Perplexity: {report['perplexity']:.4f}\n"
    assert "must fill a window of 1024" in str(ours("clean.txt", "--context", "1024").exception)
    assert "cannot be read" in str(ours("none.txt").exception)
    command = [
        llama_cpp.installed("bin/llama-perplexity"),
        "-m",
        path,
        "-f",
        tmp_path / "clean.txt",
        "-c",
        "64",
        "-b",
        "64",
        "-t",
        "1",
    ]
    together = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "errors": "replace"}
    found = llama_cpp.whole_output(lambda: subprocess.run(command, **together).stdout, r"PPL = (\S+) ")
    assert report["perplexity"] == pytest.approx(float(found[1]), rel=0.01)
