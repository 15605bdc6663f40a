"""A family from a file of one's own loads, batches, serves and fine-tunes like ours."""

import copy
import hashlib
import runpy

import peft
import pytest
import sentence_transformers as st
import torch
import transformers

import gpuffn as gf
from gpuffn.export.writer import write_gguf
from gpuffn.llm.loading import make_plan
from gpuffn.models import mpnet, registry
from tests.llm.test_architectures import IDS, decoded_logits
from tests.llm.test_encoders import SHORT, TEXTS
from tests.llm.test_finetune import EXAMPLES
from tests.support import ROOT, assert_close, run_python
from tests.support.server import serving
from tests.support.tiny_encoders import tiny_embedder
from tests.support.tiny_models import BOS, END, VOCABULARY, oracle_logits, randomized, write_tokenizer

DEMO = ROOT / "demos" / "own_family.py"


@pytest.fixture(scope="module")
def neox(tmp_path_factory):
    folder = tmp_path_factory.mktemp("neox")
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.GPTNeoXConfig(vocab_size=VOCABULARY, bos_token_id=BOS, eos_token_id=END, **sizes)
    oracle = randomized(transformers.AutoModelForCausalLM.from_config(config))
    oracle.save_pretrained(folder)
    write_tokenizer(folder)
    return folder, oracle


@pytest.fixture
def registered():
    runpy.run_path(DEMO)
    yield
    del registry.FAMILIES["gpt_neox"]


def test_it_loads_and_batches(neox, registered):
    folder, oracle = neox
    model = gf.load(folder)
    assert_close(decoded_logits(model, IDS[:12], 9), oracle_logits(oracle, IDS[:12])[8:], 3e-3)
    prompts = [IDS[:3], IDS[3:23]]
    expected = [oracle.generate(torch.tensor([ids]), max_new_tokens=4)[0, len(ids) :].tolist() for ids in prompts]
    assert [each.tokens for each in model.generate_batch(prompts, max_tokens=4)] == expected


def test_it_fine_tunes_and_peft_loads_the_result(neox, registered, tmp_path):
    folder, base = neox
    model = gf.load(folder)
    losses = gf.finetune(model, EXAMPLES, steps=4, batch_size=4, lr=1e-2, warmup_steps=0, progress=False)
    assert losses[-1] < losses[0] - 0.1
    model.save_lora(tmp_path)
    expected = oracle_logits(peft.PeftModel.from_pretrained(copy.deepcopy(base), tmp_path), IDS)
    assert_close(model.logits(IDS), expected, 3e-3)
    assert_close(gf.load(folder, lora=tmp_path).logits(IDS), expected, 3e-3)
    with pytest.raises(gf.UnsupportedError, match="no form as a GGUF"):
        write_gguf(folder, tmp_path / "a.gguf", "f16")


def test_the_server_takes_its_file(neox):
    folder, oracle = neox
    with pytest.raises(gf.UnsupportedError, match="'gpt_neox' is not supported"):
        gf.load(folder)
    with serving(folder, "--family", DEMO) as server:
        reply = server.client.completions.create(model="x", prompt=IDS[:3], max_tokens=4, temperature=0)
    expected = oracle.generate(torch.tensor([IDS[:3]]), max_new_tokens=4)[0, 3:].tolist()
    assert reply.choices[0].text == gf.load_tokenizer(folder).decode(expected)


def test_learned_positions_end_the_context(tiny):
    with pytest.raises(gf.ArgumentError, match="context must be from 1 to 256"):
        gf.load(tiny("gpt2")[0], context=257)


RELEASED_ORDERS = {
    "llama3": "333918a6",
    "qwen3": "ca1822a6",
    "phi3": "4549c3e9",
    "gemma3": "ffcd23d3",
    "gemma4 edge": "60e9c148",
}


@pytest.mark.parametrize("name", RELEASED_ORDERS)
def test_a_family_takes_its_tensors_in_the_order_of_release_0_2(name, tiny):
    """A fine-tuning checkpoint knows its base by a hash of tensors in this order."""
    names = " ".join(make_plan(tiny(name)[0]).targets)
    assert hashlib.sha256(names.encode()).hexdigest()[:8] == RELEASED_ORDERS[name]


def test_mpnet_on_random_weights(tmp_path, schedules):
    oracle = tiny_embedder("mpnet", tmp_path)
    texts = [*SHORT, "the cat in the sea, " * 9]
    assert_close(gf.load(tmp_path).embed(texts), oracle.encode(texts), 1e-3)


def test_mpnets_buckets():
    distances = torch.arange(-600, 600)
    expected = transformers.models.mpnet.modeling_mpnet.MPNetEncoder.relative_position_bucket(distances)
    assert mpnet._buckets(distances.numpy()).tolist() == expected.tolist()


@pytest.mark.large
def test_the_demo_on_the_real_pythia():
    done = run_python(DEMO)
    assert done.returncode == 0, done.stderr
    name = "EleutherAI/pythia-70m"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    oracle = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    ids = oracle.generate(tokenizer("Once upon a time, there was", return_tensors="pt").input_ids, max_new_tokens=8)
    assert repr(tokenizer.decode(ids[0])) in done.stdout


@pytest.mark.large
def test_the_real_gpt2():
    name = "openai-community/gpt2"
    model = gf.load(name)
    ids = model.tokenizer.encode(TEXTS[4])[:24]
    expected = oracle_logits(transformers.AutoModelForCausalLM.from_pretrained(name), ids)
    for found, wanted in [(model.logits(ids), expected), (decoded_logits(model, ids, 21), expected[20:])]:
        assert_close(*(torch.tensor(each).log_softmax(-1) for each in (found, wanted)), 1e-3)
        # A row of GPT-2's logits has a large offset. With keys and values in f16, transformers' own moves by up to 2.3e-3.
        assert_close(found, wanted, 3e-3)


@pytest.mark.large
def test_the_real_mpnet():
    name = "sentence-transformers/all-mpnet-base-v2"
    texts = [*TEXTS[:4], TEXTS[4] * 2]  # The last is longer than the farthest bucket.
    assert_close(gf.load(name).embed(texts), st.SentenceTransformer(name).encode(texts), 1e-3)
