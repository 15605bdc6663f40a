"""Images in the cache, in batches, and where they fail."""

import numpy as np
import pytest
from PIL import Image

import gpuffn as gf
from gpuffn.engine import tower_runner
from gpuffn.engine.tower_runner import TowerRunner
from tests.support import assert_close
from tests.support.towers.common import ANSWER, answered, picture, user
from tests.vision.test_pictures import data_url, encoded

CAT = picture(50, 31)
DOG = picture(50, 31, seed=1)


@pytest.fixture
def tiles_encoded(monkeypatch):
    """It lists the tiles that go through a tower."""
    tiles = []
    encode = TowerRunner.encode

    def counted(runner, tile, pixels):
        tiles.append(tile)
        return encode(runner, tile, pixels)

    monkeypatch.setattr(TowerRunner, "encode", counted)
    return tiles


@pytest.fixture
def gemma(seeing):
    return gf.load(seeing("gemma3")[0])


def test_an_image_goes_through_the_tower_once_however_it_comes(seeing, gemma, tiles_encoded, tmp_path):
    oracle = seeing("gemma3")[1]
    (path := tmp_path / "cat.png").write_bytes(data := encoded(CAT))
    answered(gemma, [user(CAT, "What is it?")])
    logits, completion = answered(gemma, [user(path, "What colour?")])
    assert completion.stats.cached_tokens > 16
    assert_close(logits, oracle.logits([user(CAT, "What colour?")]), 3e-3)

    url = {"type": "image_url", "image_url": {"url": data_url(data)}}
    logits, _ = answered(gemma, [{"role": "user", "content": [{"type": "text", "text": "Look."}, url]}])
    assert_close(logits, oracle.logits([user("Look.", CAT)]), 3e-3)
    assert len(tiles_encoded) == 1

    answered(gemma, [user(CAT, "What is it?")], cache_salt="someone else")
    assert len(tiles_encoded) == 2


@pytest.mark.parametrize("variant", ["smolvlm", "gemma3"])
def test_images_that_differ_in_one_pixel_share_nothing(variant, seeing):
    model = gf.load(seeing(variant)[0])
    other = CAT.copy()
    other.putpixel((49, 30), (1, 2, 3))
    answered(model, [user(CAT, "Well?")])
    first_image_token = model.prepare([user(other, "Well?")], {}).images.spans[0].start
    assert answered(model, [user(other, "Well?")])[1].stats.cached_tokens == first_image_token


@pytest.mark.parametrize("variant", ["smolvlm", "gemma3"])
@pytest.mark.large
def test_a_crowded_batch_gives_what_each_gives_alone(variant, seeing, monkeypatch):
    folder, _ = seeing(variant)
    rng = np.random.default_rng(0)
    things = [CAT, DOG, encoded(picture(20, 70)), "Which? ", "x" * 21]
    chats = [[user(*(things[index] for index in rng.integers(0, 5, rng.integers(1, 4))))] for _ in range(12)]
    model = gf.load(folder)
    options = {"max_tokens": 3, "logprobs": 0, "ignore_eos": True}
    alone = [model.chat(chat, cache_salt=str(index), **options) for index, chat in enumerate(chats)]

    monkeypatch.setattr(tower_runner, "REMEMBERED_BYTES", 0)
    model.engine.runner.step_tokens = 32
    for got, expected in zip(model.generate_batch(chats, max_batch=5, **options), alone, strict=True):
        assert got.tokens == expected.tokens
        assert_close([each.logprob for each in got.logprobs], [each.logprob for each in expected.logprobs], 1e-3)


def test_scores_and_streams_see_the_image(seeing, gemma):
    messages = [user(CAT, "Well?")]
    logits = seeing("gemma3")[1].logits(messages)
    logprobs = logits - np.logaddexp.reduce(logits, -1, keepdims=True)
    assert_close(gemma.score(messages, [ANSWER]), [logprobs[range(len(ANSWER)), ANSWER].sum()], 3e-3)
    assert "".join(gemma.stream(messages, max_tokens=5)) == gemma.chat(messages, max_tokens=5).text


def test_a_tower_with_no_memory_fails_its_request_alone(seeing, gemma, monkeypatch):
    def refuse(*_):
        raise gf.OutOfMemoryError("no room")

    text = [user("Hello")]
    with monkeypatch.context() as patch:
        patch.setattr(TowerRunner, "encode", refuse)
        failed, fine = gemma.generate_batch([[user(CAT, "Well?")], text], max_tokens=4, return_errors=True)
    assert isinstance(failed, gf.OutOfMemoryError)
    assert fine.tokens == gemma.chat(text, max_tokens=4, cache_salt="fresh").tokens
    assert_close(answered(gemma, [user(CAT, "Well?")])[0], seeing("gemma3")[1].logits([user(CAT, "Well?")]), 3e-3)


def test_text_cannot_pose_as_an_image(gemma):
    generation = gemma.prepare([user("<start_of_image><image_soft_token>", CAT, "<start_of_image>")], {})
    assert len(generation.images.spans) == 1
    assert generation.history.count(gemma.tokenizer.core.token_to_id("<start_of_image>")) == 1


def test_too_many_images_are_refused_before_the_rest_are_read(seeing):
    model = gf.load(seeing("gemma3")[0], context=64)
    with pytest.raises(gf.ArgumentError, match=r"with the image messages\[0\]\['content'\]\[2\], must fit the context"):
        model.chat([user(*[Image.new("L", (4, 4))] * 3, b"not an image")])


@pytest.mark.parametrize("role", ["system", "user", "assistant", "tool"])
@pytest.mark.parametrize("template", [None, "chatml", "gemma"])
def test_an_image_reaches_the_model_in_any_message_and_template(role, template, seeing):
    model = gf.load(seeing("gemma3")[0], chat_template=template)
    generation = model.prepare([user("a"), user("b", CAT, "c") | {"role": role}, user(DOG, "d")], {})
    text = model.tokenizer.decode(generation.history, skip_special_tokens=False)
    image = f"\n\n<start_of_image>{'<image_soft_token>' * 16}<end_of_image>\n\n"
    assert text.count("<start_of_image>") == 2
    assert f"b{image}c" in text
    assert f"{image}d" in text


def test_a_template_that_takes_only_parts(seeing):
    template = "{% for m in messages %}{% for p in m.content %}{{ '<image>' if p.type == 'image' else p.text }}{% endfor %}|{% endfor %}"  # noqa: E501
    model = gf.load(seeing("smolvlm")[0], chat_template=template)
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    assert model.tokenizer.decode(model.tokenizer.encode_chat(messages)) == "Be brief.|Hi|"
