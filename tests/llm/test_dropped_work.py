"""A model gives no answer that rests on work which the driver dropped."""

import pytest

import gpuffn as gf
from gpuffn.training.adapters import starting_pairs
from gpuffn.training.settings import Settings
from gpuffn.training.trainer import Trainer
from gpuffn.training.turns import Tokens
from tests.runtime.dropping import DROPPED, assert_every_dropped_submit_is_an_error, drop_submit, expendable
from tests.support.tiny_encoders import tiny_embedder

OPTIONS = {"max_tokens": 3, "ignore_eos": True}
PROMPT = list(range(40, 60))
CALLS = {
    "generate": lambda model: model.generate(PROMPT, **OPTIONS),
    "logprobs": lambda model: model.generate(PROMPT, logprobs=1, **(OPTIONS | {"max_tokens": 1})),
    "logits": lambda model: model.logits(PROMPT[:8]),
    "score": lambda model: model.score(PROMPT, [[1]]),
}


@pytest.fixture(scope="module")
def shared_model(tiny):
    return gf.load(tiny("llama")[0], context=64)


def start_afresh(model):
    """With steps so short that a prompt has chunks with no output."""
    model.drop_cache()
    model.engine.set_limits(model.engine.limits._replace(step_tokens=8))


@pytest.mark.parametrize("name", CALLS)
def test_every_submit_of_a_call(name, shared_model, device):
    call = CALLS[name]
    assert_every_dropped_submit_is_an_error(device, lambda: call(shared_model), lambda: start_afresh(shared_model))


def test_the_cache_of_a_dropped_chunk_is_never_used(shared_model, device):
    with expendable(device) as patch:
        start_afresh(shared_model)
        drop_submit(patch, device, 0)
        for _ in range(2):
            with pytest.raises(gf.DeviceError, match=DROPPED):
                shared_model.generate(PROMPT, **OPTIONS)


def test_a_decode_step_is_one_submit_and_one_wait(shared_model, device):
    def costs(tokens):
        with expendable(device) as patch:
            start_afresh(shared_model)
            submits = drop_submit(patch, device, None)
            waits = []
            wait = device.backend.wait
            patch.setattr(device.backend, "wait", lambda *given: waits.append(wait(*given)))
            shared_model.generate([1], max_tokens=tokens, ignore_eos=True)
        return len(submits), len(waits)

    submits, waits = costs(2)
    assert costs(7) == (submits + 5, waits + 5)


def test_every_submit_of_a_training_loss(shared_model, device):
    settings = Settings(steps=1)
    decoder = shared_model.decoder
    pairs = starting_pairs(decoder, None, settings)
    trainers = []
    assert_every_dropped_submit_is_an_error(
        device,
        lambda: trainers[-1].loss([[Tokens.of(PROMPT[:8], 1)]]),
        lambda: trainers.append(Trainer(decoder, pairs, settings, 16)),
    )


def test_every_submit_of_an_embedding(tmp_path, device):
    tiny_embedder("bert", tmp_path)
    encoder = gf.load(tmp_path)
    texts = ["the sea", "a cat in winter"]
    encoder.embed(texts)
    assert_every_dropped_submit_is_an_error(device, lambda: encoder.embed(texts))
