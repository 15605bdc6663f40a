"""The real model, against transformers."""

import numpy as np
import pytest
import torch
import transformers

import gpuffn as gf
from tests.support import SMOLLM2, assert_close, llama_cpp, run_cli_with_bars, set_family

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
STORY = [{"role": "user", "content": "Write two sentences about the sea in winter."}]
SEA = "In winter the sea turns grey and heavy, and the wind throws spray over the harbour wall. Few boats go out."
ESSAY = f"""{SEA} The crews stay ashore and mend their nets, and the talk in the village turns to prices and to next year.

A lighthouse works by gathering the light of one lamp into a narrow beam. Early ones burned wood or coal in an open grate,
and could be seen for only a few miles. Lenses made of rings of glass changed that in the nineteenth century, because they
bend almost all of the light towards the horizon. Each station flashes in its own rhythm, so a sailor can tell where he is.

To find the average of a list of numbers in Python, add them up and divide by how many there are:

def average(numbers):
    if not numbers:
        raise ValueError("the list is empty")
    return sum(numbers) / len(numbers)

"Did you remember the bread?" she asked. He looked at the bag in his hand, which held milk, six eggs and a newspaper, and
admitted that he had not. It was raining again by the time he reached the corner, and the shop had closed for lunch."""


def mean_kl(*logits):
    expected, got = (torch.tensor(each).double().log_softmax(-1) for each in logits)
    return (expected.exp() * (expected - got)).sum(-1).mean().item()


@pytest.mark.parametrize("kind", ["safetensors", pytest.param("gguf", marks=pytest.mark.large)])
def test_logits_and_greedy_text_are_transformers(kind):
    folder = llama_cpp.smollm2_folder()
    source = SMOLLM2 if kind == "safetensors" else llama_cpp.smollm2_gguf()
    where = {"gguf_file": source.name, "pretrained_model_name_or_path": source.parent} if kind == "gguf" else {}
    oracle = transformers.AutoModelForCausalLM.from_pretrained(
        **{"pretrained_model_name_or_path": folder} | where, dtype=torch.float32
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(STORY, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    with torch.no_grad():
        ids = oracle.generate(prompt, max_new_tokens=20, do_sample=False)
        expected = oracle(ids).logits[0].numpy()

    model = gf.load(source, context=256)
    logits = model.logits(ids[0])
    assert logits.dtype == np.float32
    assert_close(logits, expected, 2e-3)
    completion = model.chat(STORY, max_tokens=20, logprobs=0)
    logprobs = torch.tensor(expected[prompt.shape[1] - 1 :]).log_softmax(-1)[range(20), completion.tokens]
    assert [each.logprob for each in completion.logprobs] == pytest.approx(logprobs.tolist(), abs=0.01)
    assert completion.text == tokenizer.decode(ids[0, prompt.shape[1] :], skip_special_tokens=True)
    assert completion.stats.prompt_tokens == prompt.shape[1]


@pytest.mark.large
@pytest.mark.slowest
def test_the_gpu_schedules_answer_and_fast_stays_close_to_exact(device, monkeypatch):
    set_family(monkeypatch, device, "hardware", packed_dot=True)
    exact, fast = (gf.load(llama_cpp.smollm2_gguf(), context=256, precision=each) for each in ("exact", "fast"))
    assert "Paris" in exact.chat(QUESTION, max_tokens=8).text
    ids = exact.tokenizer.encode_chat([*STORY, {"role": "assistant", "content": SEA}])[:64]
    expected = exact.logits(ids)
    assert mean_kl(expected, fast.logits(ids)) < 1e-5  # tokens whose logits are read keep 16 bits
    fast.engine.runner.has_stages = False  # so that all are rounded to bytes, as a prompt's are
    divergence = mean_kl(expected, fast.logits(ids))
    print(f"mean KL over {len(ids)} tokens: {divergence:.5f}")
    assert 0 < divergence < 0.005


@pytest.mark.large
@pytest.mark.slowest
def test_quantizing_to_q4_k_is_as_good_as_llama_cpps_file():
    sources = [(SMOLLM2, None), (llama_cpp.smollm2_gguf(), None), (SMOLLM2, "q4_k")]
    _, theirs, ours = (gf.estimate_memory(source, quantize=quantize).weights for source, quantize in sources)
    assert ours == pytest.approx(theirs, rel=0.03)
    ids = gf.load_tokenizer(SMOLLM2).encode(ESSAY)
    exact, *rounded = (gf.load(source, quantize, len(ids)).logits(ids) for source, quantize in sources)
    their_loss, our_loss = (mean_kl(exact, each) for each in rounded)
    print(f"over {len(ids)} tokens: mean KL {our_loss:.4f} against {their_loss:.4f}, {ours:,} bytes against {theirs:,}")
    assert our_loss <= 1.1 * their_loss


@pytest.mark.large
def test_the_8_bit_cache_stays_close():
    ids = gf.load_tokenizer(SMOLLM2).encode(ESSAY)
    divergence = mean_kl(*(gf.load(llama_cpp.smollm2_gguf(), cache_dtype=each).logits(ids) for each in ("f16", "q8_0")))
    print(f"mean KL over {len(ids)} tokens: {divergence:.5f}")
    assert 0 < divergence < 0.005


@pytest.mark.large
def test_quantized_at_load_from_the_command_line(device):
    done = run_cli_with_bars("run", SMOLLM2, QUESTION[0]["content"], "--quantize", "q4_k", "--max-tokens", 16)
    assert "Paris" in done.stdout, done.stderr
    assert device.info.name in done.stderr
    assert "tokens/s" in done.stderr
    assert ("software adapter" in done.stderr) == device.info.is_software
    assert "Quantizing to q4_k" in done.stderr
