"""Images through the command line, the server and Ray."""

import re

import numpy as np
import openai
import pytest
import ray.data.block

import gpuffn as gf
import gpuffn.ray
from tests.support import run_cli
from tests.support.server import serving
from tests.support.towers.common import picture, user
from tests.vision.test_pictures import data_url, encoded

CAT = picture(50, 31)
DOG = picture(31, 50)


@pytest.fixture(scope="module")
def folder(seeing):
    return seeing("smolvlm")[0]


@pytest.fixture(scope="module")
def answer(folder):
    model = gf.load(folder)
    return lambda *content, **options: model.chat([user(*content)], max_tokens=6, **options)


@pytest.mark.large
def test_run_and_chat(folder, answer, tmp_path):
    CAT.save(cat := tmp_path / "my cat.png")
    DOG.save(dog := tmp_path / "dog.png")
    expected = answer(CAT, DOG, "Which?").text
    assert expected != answer(DOG, CAT, "Which?").text
    done = run_cli("run", folder, "Which?", "--image", cat, "--image", dog, "--max-tokens", 6)
    assert done.stdout == expected + "\n", done.stderr

    lines = [f"/image {tmp_path / 'none.png'}", f"/image '{cat}'", f"/image {dog}", "Which?"]
    done = run_cli("chat", folder, "--max-tokens", 6, input="\n".join(lines))
    assert "none.png cannot be read" in done.stderr
    assert done.stdout == expected + "\n"


def test_the_server(folder, answer, tmp_path):
    url = data_url(encoded(CAT))
    expected = answer(CAT, "What?", logprobs=0)

    def chat(part, **options):
        messages = [{"role": "user", "content": [part, {"type": "text", "text": "What?"}]}]
        return server.client.chat.completions.create(model="m", messages=messages, max_tokens=6, **options)

    with serving(folder) as server:
        logprobs = (
            chat({"type": "image_url", "image_url": {"url": url, "detail": "low"}}, logprobs=True).choices[0].logprobs
        )
        np.testing.assert_allclose(
            [each.logprob for each in logprobs.content], [each.logprob for each in expected.logprobs], atol=1e-4
        )

        content = [{"type": "input_image", "image_url": url}, {"type": "input_text", "text": "What?"}]
        response = server.client.responses.create(
            model="m", input=[{"role": "user", "content": content}], max_output_tokens=6
        )
        assert response.output_text == expected.text

        large = data_url(encoded(picture(1000, 800)))
        assert len(large) > 1 << 20
        assert chat({"type": "image_url", "image_url": {"url": large}}).usage.completion_tokens

        CAT.save(path := tmp_path / "cat.png")
        parts = [
            {"type": "image_url", "image_url": {"url": each}}
            for each in (f"http://{server.host}/health", str(path), path.as_uri())
        ]
        for part in [
            *parts,
            {"type": "image", "image": str(path)},
            {"type": "image_url", "image_url": {"url": url[:-400]}},
        ]:
            with pytest.raises(openai.BadRequestError, match=r"messages\[0\]\['content'\]\[0\]"):
                chat(part)
        assert "/health" not in server.log.read_text()


def test_the_server_holds_an_image_once_and_only_for_its_request(folder):
    count = "sum(type(each).__name__ == 'Picture' for each in gc.get_objects())"
    with serving(folder, fault=f"import gc, sys; gc.disable(); print('Held', {count}, file=sys.stderr)") as server:
        for seed in range(6):
            part = {"type": "image_url", "image_url": {"url": data_url(encoded(picture(50, 31, seed)))}}
            messages = [{"role": "user", "content": [part]}]
            server.client.chat.completions.create(model="m", messages=messages, max_tokens=1, n=4)
        held = [int(each) for each in re.findall(r"Held (\d+)", server.log.read_text())]
    assert 1 <= max(held) <= 2  # The request before may still be on its way out.


@pytest.mark.large
def test_rays_rows(folder, answer):
    def through_arrow(rows):
        table = ray.data.block.BlockAccessor.batch_to_block({key: [row[key] for row in rows] for key in rows[0]})
        return ray.data.block.BlockAccessor.for_block(table).to_numpy()

    generate = gpuffn.ray.Generate(folder, image_column="image", max_tokens=6)
    rows = [{"prompt": "What?", "image": each} for each in (encoded(CAT), b"junk", None)]
    results = generate(through_arrow(rows))
    assert list(results["text"]) == [answer(CAT, "What?").text, None, answer("What?").text]
    assert "is not an image" in results["error"][1]
    pixels = through_arrow([{"prompt": "What?", "image": np.asarray(each)} for each in (CAT, DOG)])
    assert list(generate(pixels)["text"]) == [answer(each, "What?").text for each in (CAT, DOG)]

    messages = [user("What?")]
    messages[0]["content"].insert(0, {"type": "image_url", "image_url": {"url": data_url(encoded(CAT))}})
    results = gpuffn.ray.Generate(folder, max_tokens=6)(through_arrow([{"prompt": messages}]))
    assert list(results["text"]) == [answer(CAT, "What?").text], results["error"]
