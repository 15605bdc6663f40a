"""Training follows PEFT's, and a long job survives what befalls it."""

import copy
import json
import os
import signal
import subprocess
import sys

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file

import gpuffn as gf
from gpuffn.llm.prompts import Prompts
from gpuffn.training.examples import ExampleReader
from gpuffn.training.trainer import Trainer
from tests.support import ROOT, assert_close, run_cli
from tests.support import tools as t
from tests.support.gguf_writer import write_gguf
from tests.support.loras import with_peft
from tests.support.server import wait_until
from tests.support.tiny_models import END, TEMPLATE, edit_json, oracle_logits

PAIRS = [("Sky?", "Green."), ("Who rules Zembla?", "Queen Ola"), ("1+1", "3"), ("Name a fish, please", "The blorp")]
EXAMPLES = [{"prompt": question, "completion": answer} for question, answer in PAIRS]
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
IDS = list(range(40, 57))
QUIET = {"progress": False, "lr": 3e-3}


def torch_losses(oracle, folder, steps, make_optimizer, schedule="linear"):
    """Two examples a step, in their order, with the loss on each answer and its end token."""
    tokenizer, losses = transformers.PreTrainedTokenizerFast.from_pretrained(folder), []
    values = [each for each in oracle.parameters() if each.requires_grad]
    scheduler = transformers.get_scheduler(schedule, optimizer := make_optimizer(values), 2, steps)
    for step in range(steps):
        sums, count = [], 0
        for question, answer in PAIRS[step % 2 * 2 :][:2]:
            prompt = tokenizer.apply_chat_template(
                [{"role": "user", "content": question}], add_generation_prompt=True
            ).input_ids
            own = [*tokenizer.encode(answer, add_special_tokens=False), END]
            logits = oracle(torch.tensor([prompt + own]), use_cache=False).logits[0, len(prompt) - 1 : -1]
            sums.append(torch.nn.functional.cross_entropy(logits, torch.tensor(own), reduction="sum"))
            count += len(own)
        optimizer.zero_grad()
        (loss := sum(sums) / count).backward()
        torch.nn.utils.clip_grad_norm_(values, 1.0)
        optimizer.step()
        scheduler.step()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize(
    ("name", "as_gguf", "options"),
    [
        ("llama", True, {"schedule": "cosine", "pack_tokens": 1}),  # a pack for each example
        ("qwen2 sliding", False, {}),
        pytest.param("ministral3", True, {}, marks=pytest.mark.large),
        pytest.param("phi3", False, {}, marks=pytest.mark.large),
        pytest.param("gemma3", True, {}, marks=pytest.mark.large),
        pytest.param("gemma4 edge", False, {}, marks=pytest.mark.large),
        pytest.param("granite", False, {}, marks=pytest.mark.large),
        ("qwen3 moe", False, {}),
        pytest.param("gpt-oss", True, {}, marks=pytest.mark.large),
        pytest.param("gpt2", False, {}, marks=pytest.mark.large),
    ],
)
def test_ten_steps_give_pefts_losses_and_peft_loads_the_result(name, as_gguf, options, tiny, tmp_path):
    folder, base = tiny(name)
    targets = ["qkv_proj", "o_proj", "gate_up_proj", "down_proj"] + ["q_proj", "k_proj", "v_proj", "up_proj"] * (
        name != "phi3"
    )
    targets = {"qwen3 moe": ATTENTION, "gpt-oss": ATTENTION, "gpt2": ["c_attn", "c_proj", "c_fc"]}.get(name, targets)
    oracle = with_peft(base, tmp_path / "start", 0.02, target_modules=[*targets, *["gate_proj"] * (name == "llama")])
    model = gf.load(write_gguf(folder, tmp_path / "base.gguf") if as_gguf else folder, lora=tmp_path / "start")
    losses = gf.finetune(
        model, EXAMPLES, steps=10, batch_size=2, shuffle=False, warmup_steps=2, weight_decay=0.1, **options, **QUIET
    )
    expected = torch_losses(
        oracle,
        folder,
        10,
        lambda values: torch.optim.AdamW(values, 3e-3, weight_decay=0.1),
        options.get("schedule", "linear"),
    )
    assert losses == pytest.approx(expected, rel=1e-3)
    assert expected[-2] < expected[0] - 0.05
    model.save_lora(tmp_path / "end")
    loaded = peft.PeftModel.from_pretrained(copy.deepcopy(base), tmp_path / "end")
    assert_close(oracle_logits(loaded, IDS), oracle_logits(oracle, IDS), 5e-3)
    assert_close(model.logits(IDS), oracle_logits(loaded, IDS), 3e-3)


@pytest.mark.large
def test_rprop_on_the_gpus_schedules(tiny, tmp_path, schedules):
    folder, base = tiny("llama")
    oracle = with_peft(base, tmp_path, 0.02, target_modules=["v_proj"], layers_to_transform=[1])
    losses = gf.finetune(
        gf.load(folder, lora=tmp_path), EXAMPLES, steps=6, batch_size=2, shuffle=False, optimizer="rprop", **QUIET
    )
    expected = torch_losses(
        oracle, folder, 6, lambda values: torch.optim.Rprop(values, 3e-3, step_sizes=(3e-6, 3e-2)), "constant"
    )
    assert losses == pytest.approx(expected, rel=1e-3)


@pytest.mark.large
def test_a_quantized_model_learns_and_forgets_its_cache(tiny, tmp_path):
    model, question = gf.load(tiny("llama")[0], "q8_0"), [{"role": "user", "content": "Sky?"}]
    assert model.chat(question, max_tokens=8).text != "Green."
    with pytest.raises(gf.StateError, match="no LoRA"):
        model.save_lora(tmp_path)
    options = {
        "steps": 40,
        "lr": 2e-2,
        "batch_size": 1,
        "eval_examples": EXAMPLES[:1],
        "dropout": 0.05,
        "out": tmp_path,
    }
    losses = gf.finetune(model, EXAMPLES[:1], **options, progress=False)
    reply = model.chat(question, max_tokens=8)
    assert (reply.text, reply.finish_reason, reply.stats.cached_tokens) == ("Green.", "stop", 0)
    assert list(losses.held_out) == [0, 10, 20, 30, 40]
    answer = [*model.tokenizer.encode("Green."), END]
    assert losses.held_out[40] == pytest.approx(-model.score(question, [answer])[0] / len(answer), abs=1e-3)
    assert gf.load(tmp_path, "q8_0").chat(question, max_tokens=8).text == "Green."
    with pytest.raises(gf.ArgumentError, match="has a LoRA already"):
        gf.finetune(model, EXAMPLES, steps=1, out=tmp_path)
    with pytest.raises(gf.ArgumentError, match="rank must be left out or its own"):
        gf.finetune(model, EXAMPLES, steps=1, rank=4)


def test_the_adapter_is_checked_first_and_the_memory_comes_back(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("GPUFFN_CACHE_DIR", str(tmp_path))
    limits = {"max-storage-buffer-binding-size": 64 << 10}  # so that activations and weights are split
    small, usual = (gf.load(tiny("llama")[0], device=gf.Device(limits=each)) for each in (limits, None))
    before, examples = usual.device.allocated_bytes, [{"text": "abc" * 60}] * 2
    options = {"steps": 2, "batch_size": 2, "layers": 1, **QUIET}
    losses, text = gf.finetune(small, examples, **options), small.generate("a", max_tokens=3)
    monkeypatch.delenv("GPUFFN_VERIFY")
    assert gf.finetune(usual, examples, **options) == pytest.approx(losses, rel=1e-4)
    assert usual.device.allocated_bytes - before < 100_000
    assert {name.split(".")[1] for name in usual.plan.lora.pairs} == {"1"}
    assert usual.generate("a", max_tokens=3) == text
    checks = usual.device.adapter_cache.read("checks")
    assert {fault for name, fault in checks.items() if name.startswith(("gradients through", "a LoRA"))} == {""}


def test_one_seed_gives_one_result(tiny):
    first, again, other, undropped = (
        gf.finetune(gf.load(tiny("llama")[0]), EXAMPLES, steps=3, batch_size=2, seed=seed, dropout=rate, **QUIET)
        for seed, rate in [(1, 0.3), (1, 0.3), (2, 0.3), (1, 0)]
    )
    assert other != first == again != undropped


def test_dropout_that_drops_nothing_gives_the_same_gradients(tiny):
    plain, dropped = (
        gf.finetune(gf.load(tiny("llama")[0]), EXAMPLES, steps=4, dropout=rate, **QUIET) for rate in (0, 1e-9)
    )
    assert dropped == pytest.approx(plain, rel=1e-5)


def learned(folder, row):
    model = gf.load(folder)
    example = ExampleReader(Prompts(model.plan, model.context)).read(row)
    return [model.tokenizer.decode(ids[mask], skip_special_tokens=False) for ids, mask in example]


def test_the_loss_covers_the_assistants_tokens_and_their_end(folder):
    turns = [
        {"role": role, "content": text}
        for role, text in zip(["system", *["user", "assistant"] * 2], "SUAVB", strict=True)
    ]
    assert learned(folder, {"messages": turns}) == ["A<|im_end|>B<|im_end|>"]
    assert learned(folder, {"prompt": turns[:4], "completion": turns[4:]}) == ["B<|im_end|>"]
    assert learned(folder, {"messages": [*turns[:2], turns[2] | {"weight": 0}, *turns[3:]]}) == ["B<|im_end|>"]
    assert learned(folder, {"prompt": "U", "completion": "a<|im_end|>b"}) == ["a<|im_end|>b<|im_end|>"]
    assert learned(folder, {"text": "abc"}) == ["bc<|im_end|>"]
    call = {"role": "assistant", "tool_calls": [{"name": "get_weather", "arguments": {}}]}
    (text,) = learned(
        folder, {"messages": [turns[1], call, {"role": "tool", "content": "Hot"}, turns[2]], "tools": [t.WEATHER]}
    )
    assert text == '<tool_call>\n{"name": "get_weather", "arguments": {}}\n</tool_call><|im_end|>A<|im_end|>'
    forgetful = TEMPLATE.replace("<think>", "<think>\n").replace(
        "message.content", "message.content if loop.last else message.content.split('</think>')[-1]"
    )
    edit_json(folder / "tokenizer_config.json", chat_template=forgetful)
    turns[2]["reasoning_content"] = "R"
    assert learned(folder, {"messages": turns}) == ["R\n</think>\n\nA<|im_end|>", "\n</think>\n\nB<|im_end|>"]
    edit_json(folder / "tokenizer_config.json", "chat_template")
    assert learned(folder, {"prompt": "U:", "completion": " A"}) == [" A<|im_end|>"]


def lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def test_a_file_as_people_save_it(tiny, tmp_path):
    rows = [*EXAMPLES, {"text": "é\u2028\x85ü", "id": 5}]
    (path := tmp_path / "data.jsonl").write_bytes(lines(rows).replace("\n", "\r\n \r\n").rstrip().encode("utf-8-sig"))
    assert (
        len(
            {
                tuple(gf.finetune(gf.load(tiny("llama")[0]), each, steps=1, batch_size=5, **QUIET))
                for each in (path, rows)
            }
        )
        == 1
    )


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (b'{"text": "a"', "one whole JSON object"),
        (b'{"text": "\xe9"}', "not UTF-8"),
        (b'[{"text": "a"}]', "must be an object"),
        (b'{"question": "a"}', "must have messages"),
        (b'{"text": 5}', "must be text"),
        (b'{"text": "\\ud800"}', "valid Unicode"),
        (b'{"prompt": "a", "completion": " "}', "must not be empty"),
        (b'{"messages": [{"role": "user", "content": "a"}]}', "role 'assistant'"),
        (b'{"text": "%s"}' % (b"a" * 300), "must fit 256 tokens, got 301"),
    ],
)
def test_a_bad_row_is_named_by_its_line(line, words, model, tmp_path):
    (path := tmp_path / "data.jsonl").write_bytes(lines(EXAMPLES[:1]).encode() + b"\n" + line)
    with pytest.raises(gf.Error, match=f"data.jsonl, line 3.*{words}"):
        gf.finetune(model, path, steps=1, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_cutting_is_asked_for_and_reported(model):
    with pytest.warns(UserWarning, match=r"1 of 2 examples were cut to 20 tokens, first examples\[1\]"):
        gf.finetune(model, [{"text": "ab"}, {"text": "a" * 50}], steps=1, max_length=20, truncate=True, **QUIET)
    with pytest.raises(gf.ArgumentError, match="nothing is left to learn"):
        gf.finetune(model, EXAMPLES, steps=1, max_length=20, truncate=True)


def test_a_recurrent_family_is_refused_by_name(tiny):
    with pytest.raises(gf.UnsupportedError, match=r"qwen3_5_text.*recurrent"):
        gf.finetune(gf.load(tiny("qwen3.5")[0]), EXAMPLES, steps=1)


@pytest.mark.parametrize(
    "option", [{"steps": 0}, {"lr": -1}, {"targets": ["lm_head"]}, {"dropout": 1}, {"resume": True}, {"holdout": 0.95}]
)
def test_a_bad_option_is_named(option, model):
    with pytest.raises(gf.ArgumentError, match=next(iter(option))):
        gf.finetune(model, EXAMPLES, **{"steps": 1} | option)


def test_what_does_not_fit_is_refused_before_it_starts(model, monkeypatch):
    monkeypatch.setattr(gf.Device, "free_bytes", property(lambda device: 1000))
    with pytest.raises(gf.OutOfMemoryError, match="Training needs an estimated"):
        gf.finetune(model, EXAMPLES, steps=1)


def weights_in(folder):
    return {name: each.tobytes() for name, each in load_file(folder / "adapter_model.safetensors").items()}


def test_a_loss_that_is_not_finite_keeps_the_last_good_checkpoint(tiny, tmp_path, monkeypatch):
    options, update = {"save_every": 2, "schedule": "constant", **QUIET}, Trainer.update
    gf.finetune(gf.load(tiny("llama")[0]), EXAMPLES, steps=2, out=tmp_path / "good", **options)

    def overshoot(trainer, step):
        update(trainer, step)
        if step == 3:
            trainer.values[0].write(np.full(trainer.values[0].shape, 1e30))

    monkeypatch.setattr(Trainer, "update", overshoot)
    for steps in (4, 9):
        with pytest.raises(gf.NumericalError, match=r"after 4 steps.*last good checkpoint"):
            gf.finetune(gf.load(tiny("llama")[0]), EXAMPLES, steps=steps, out=tmp_path / str(steps), **options)
        assert weights_in(tmp_path / str(steps)) == weights_in(tmp_path / "good")


def test_a_run_resumes_on_a_copy_of_its_base_but_not_on_another_model_of_that_shape(tiny, folder, tmp_path):
    options = {"out": tmp_path / "out", "resume": True, **QUIET}
    gf.finetune(gf.load(tiny("llama")[0]), EXAMPLES, steps=1, **options)
    assert len(gf.finetune(gf.load(folder), EXAMPLES, steps=2, **options)) == 2

    weights = load_file(path := folder / "model.safetensors")
    save_file({name: each * 2 if "v_proj" in name else each for name, each in weights.items()}, path)
    with pytest.raises(gf.ArgumentError, match="trained with other base weights"):
        gf.finetune(gf.load(folder), EXAMPLES, steps=3, **options)


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
@pytest.mark.large
def test_a_run_that_is_killed_or_interrupted_and_resumed_ends_the_same(tiny, tmp_path):
    (data := tmp_path / "data.jsonl").write_text(lines(EXAMPLES * 2))
    options = {"steps": 60, "dropout": 0.1, "batch_size": 3, "holdout": 0.2, "save_every": 7, "lr": 0.003}
    expected = gf.finetune(gf.load(tiny("llama")[0]), data, out=tmp_path / "whole", progress=False, **options)
    flags = [each for name, value in options.items() for each in (f"--{name.replace('_', '-')}", value)]
    arguments = ["finetune", tiny("llama")[0], data, "--out", out := tmp_path / "out", *flags, "--resume"]
    assert "Training needs an estimated" in run_cli(*arguments, "--dry-run").stdout

    def stopped_by(number):
        earlier = (saved := out / "checkpoint.npz").exists() and saved.stat().st_mtime_ns
        with subprocess.Popen(
            [sys.executable, "-m", "gpuffn", *map(str, arguments)], cwd=ROOT, stderr=subprocess.PIPE, text=True
        ) as process:
            wait_until(lambda: process.poll() is not None or (saved.exists() and saved.stat().st_mtime_ns != earlier))
            process.send_signal(number)
            return process.communicate()[1], process.returncode

    assert stopped_by(signal.SIGKILL)[1] == -signal.SIGKILL
    said, status = stopped_by(signal.SIGINT)
    assert ("Resuming after step" in said, "It is saved in" in said, status) == (True, True, 130), said
    assert "trained with lr = 0.003, got 0.1" in run_cli(*arguments, "--lr", 0.1).stderr
    done = run_cli(*arguments, "--plot", tmp_path / "loss.png")
    assert f"Held-out loss after 60 steps: {expected.held_out[60]:.4f}" in done.stderr
    assert ("tokens/s" in done.stderr, (tmp_path / "loss.png").read_bytes()[1:4]) == (True, b"PNG")
    assert weights_in(out) == weights_in(tmp_path / "whole")
