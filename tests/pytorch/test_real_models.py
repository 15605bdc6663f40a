"""Real weights, unchanged, within 1e-3 of PyTorch."""

import numpy as np
import pytest
import torch
import transformers
from sklearn.datasets import load_sample_image

from tests.support import SMOLLM2, run_python
from tests.support.compiling import assert_compiles, assert_same

pytestmark = pytest.mark.large


@pytest.fixture(scope="module")
def pixels():
    image = torch.tensor(load_sample_image("china.jpg")).permute(2, 0, 1)[None] / 127.5 - 1
    return torch.nn.functional.interpolate(image, (224, 224), mode="area").contiguous()


def test_resnet_18(pixels):
    model = transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-18")
    assert_compiles(model, pixels, tolerance=1e-3)


def test_vit(pixels):
    assert_compiles(
        transformers.ViTForImageClassification.from_pretrained("google/vit-base-patch16-224"), pixels, tolerance=1e-3
    )


def assert_generates_the_same(model, captured, **inputs):
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(**inputs, **options)
    model.compile(backend="gpuffn")
    model.get_encoder().compile(backend="gpuffn")
    found = model.generate(**inputs, **options)
    assert_same([found.sequences, found.logits], [expected.sequences, expected.logits], 1e-3)
    assert sum(labels["attention"] > 0 for labels in captured) > len(expected.logits)


@pytest.mark.slowest
def test_whisper_through_its_own_generate(captured):
    name = "openai/whisper-tiny"
    time = np.arange(32000) / 16000
    sound = np.sin(2 * np.pi * (200 + 300 * time) * time) * np.sin(9 * time) ** 2
    features = transformers.WhisperFeatureExtractor.from_pretrained(name)(
        sound, sampling_rate=16000, return_tensors="pt"
    )
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name)
    assert_generates_the_same(model, captured, **features, language="en")


def test_flan_t5(captured):
    name = "google/flan-t5-small"
    inputs = transformers.AutoTokenizer.from_pretrained(name)(
        "Translate to German: The house is small.", return_tensors="pt"
    )
    assert_generates_the_same(transformers.AutoModelForSeq2SeqLM.from_pretrained(name), captured, **inputs)


def test_smollm2_with_each_mlp_as_one_fused_ffn(captured):
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    ids = transformers.AutoTokenizer.from_pretrained(SMOLLM2)("The capital of France is", return_tensors="pt").input_ids
    assert_compiles(lambda ids: model(ids).logits, ids, tolerance=1e-3)
    assert [labels["fused_ffn"] for labels in captured] == [30]


@pytest.mark.slowest
def test_the_demo_labels_an_image():
    done = run_python("demos/label_image.py")
    assert done.returncode == 0, done.stderr
    assert "daisy" in done.stdout
