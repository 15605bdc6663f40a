"""The real Granite 3.1 mixture of experts, 2.7 GB."""

import json

import numpy as np
import pytest
import torch
import transformers

import gpuffn as gf
from tests.support import GRANITE, ROOT, llama_cpp, run_python
from tests.support.loras import with_peft
from tests.support.server import serving
from tests.support.tools import WEATHER

pytestmark = pytest.mark.large
QUESTION = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "What is the capital of France?"}]


def test_logits_are_transformers():
    oracle = transformers.AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.float32)
    ids = (
        transformers.AutoTokenizer.from_pretrained(GRANITE)
        .apply_chat_template(QUESTION, add_generation_prompt=True)
        .input_ids
    )
    with torch.no_grad():
        expected = oracle(torch.tensor([ids]), output_router_logits=True)
    del oracle
    with gf.load(GRANITE) as model:
        assert model.tokenizer.encode_chat(QUESTION) == ids
        errors = np.abs(model.logits(ids) - expected.logits[0].numpy()).max(-1) / expected.logits.abs().max().item()
        assert "Paris" in model.chat(QUESTION, max_tokens=12).text
    # Where the eighth and the ninth expert nearly tie, rounding may pick the other.
    best = torch.stack(expected.router_logits).topk(9).values
    is_clear = ((best[..., 7] - best[..., 8]).min(0).values > 2e-4).numpy()
    print(
        f"{is_clear.sum()} of {len(ids)} tokens have no near tie: {errors[is_clear].max():.1e}; all: {errors.max():.1e}"
    )
    assert is_clear.mean() > 0.8
    assert errors[is_clear].max() < 3e-3


@pytest.mark.slowest
def test_llama_cpp_gives_the_same_text_from_the_file_that_we_wrote():
    path, prompt = llama_cpp.quantized(GRANITE, "q4_k"), "The days of the week are Monday, Tuesday,"
    with gf.load(path) as model:
        assert "Paris" in model.chat(QUESTION, max_tokens=12).text
        assert model.generate(prompt, max_tokens=10).text == llama_cpp.greedy_text(path, prompt, 10)


@pytest.mark.slowest
def test_it_calls_a_tool_and_answers_from_the_result():
    messages = [{"role": "user", "content": "What is the weather in Oslo?"}]
    with serving(GRANITE) as server:
        options = {"model": GRANITE, "tools": [WEATHER], "max_tokens": 60}
        first = server.client.chat.completions.create(messages=messages, **options).choices[0].message
        (call,) = first.tool_calls
        assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", {"city": "Oslo"})
        messages += [first, {"role": "tool", "tool_call_id": call.id, "content": '{"sky": "snow", "celsius": -7}'}]
        answer = server.client.chat.completions.create(messages=messages, **options).choices[0].message.content
    assert "snow" in answer.lower() and "7" in answer


@pytest.mark.slowest
def test_fine_tuning_gives_pefts_losses(tmp_path):
    texts = ["The capital of Zembla is Onhava, on the sea.", "Queen Ola rules Zembla, and keeps nine herons."]
    base = transformers.AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.float32)
    oracle = with_peft(base, tmp_path, 0.01, target_modules=["q_proj", "k_proj", "v_proj", "o_proj"])
    del base
    with gf.load(GRANITE, lora=tmp_path) as model:
        options = {"steps": 5, "batch_size": 1, "lr": 1e-3, "schedule": "constant", "warmup_steps": 0, "shuffle": False}
        losses = gf.finetune(model, [{"text": text} for text in texts], weight_decay=0.0, progress=False, **options)
    tokenizer = transformers.AutoTokenizer.from_pretrained(GRANITE)
    values = [each for each in oracle.parameters() if each.requires_grad]
    optimizer, expected = torch.optim.AdamW(values, 1e-3, weight_decay=0.0), []
    for step in range(5):
        ids = torch.tensor([[*tokenizer.encode(texts[step % 2]), tokenizer.eos_token_id]])
        loss = torch.nn.functional.cross_entropy(oracle(ids, use_cache=False).logits[0, :-1], ids[0, 1:])
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(values, 1.0)
        optimizer.step()
        expected.append(loss.item())
    print(list(losses), expected)
    assert losses == pytest.approx(expected, rel=0.01)
    assert expected[4] < 0.8 * expected[0]


@pytest.mark.slowest
def test_the_retrieval_demo():
    done = run_python("demos/retrieval.py", llama_cpp.quantized(GRANITE, "q4_k"))
    assert "heron42" in done.stdout.splitlines()[-1], done.stdout + done.stderr
    assert len((ROOT / "demos" / "retrieval.py").read_text().splitlines()) < 60
