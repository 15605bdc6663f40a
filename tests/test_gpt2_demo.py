import torch
from transformers import GPT2LMHeadModel

from demos import gpt2
from tests.support import ROOT, assert_close


def test_it_gives_the_logits_and_the_text_of_transformers():
    model, tokenizer = gpt2.load()
    prompt = tokenizer.encode("The GPU is").ids
    steps = list(gpt2.generate(model, prompt, 3))
    expected = GPT2LMHeadModel.from_pretrained(gpt2.REPOSITORY).generate(
        torch.tensor([prompt]), max_new_tokens=3, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    assert [token for token, _ in steps] == expected.sequences[0, len(prompt) :].tolist()
    for (_, logits), wanted in zip(steps, expected.logits, strict=True):
        assert_close(logits, wanted[0], 2e-3)


def test_it_is_under_a_hundred_lines():
    assert len((ROOT / "demos/gpt2.py").read_text(encoding="utf-8").splitlines()) < 100
