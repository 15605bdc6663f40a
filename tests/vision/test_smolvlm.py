"""The real SmolVLM."""

from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from PIL import Image
from sklearn.datasets import load_sample_image

import gpuffn as gf
from tests.support.tiny_models import edit_json
from tests.support.towers.common import Oracle, user

pytestmark = pytest.mark.large
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


@pytest.mark.parametrize("edge", [512, pytest.param(2048, marks=pytest.mark.slowest)], ids=["one tile", "as it comes"])
def test_it_describes_a_picture_with_transformers_greedy_tokens(edge, tmp_path):
    for file in Path(snapshot_download(SMOLVLM, allow_patterns=["*.json", "model.safetensors"])).iterdir():
        if file.suffix == ".json":
            (tmp_path / file.name).write_bytes(file.read_bytes())
        elif file.is_file():
            (tmp_path / file.name).symlink_to(file)
    edit_json(tmp_path / "preprocessor_config.json", size={"longest_edge": edge})
    oracle = Oracle(
        transformers.AutoModelForImageTextToText.from_pretrained(tmp_path, dtype=torch.float32),
        transformers.AutoProcessor.from_pretrained(tmp_path),
    )
    photo = Image.fromarray(load_sample_image("china.jpg")).crop((0, 150, 640, 300))
    messages = [user(photo, "Describe this picture.")]
    inputs = oracle.inputs(messages)
    expected = oracle.model.generate(**inputs, max_new_tokens=20, do_sample=False)[0].tolist()

    model = gf.load(tmp_path)
    prompt = model.prepare(messages, {}).history
    assert prompt + model.chat(messages, max_tokens=20).tokens == expected
