"""Tiny random models of forty architectures from transformers, unchanged."""

import pytest
import torch
import transformers

import gpuffn as gf
from tests.support.compiling import assert_same

SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 48}
TEXT = SIZES | {"vocab_size": 99, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = TEXT | {"num_key_value_heads": 1, "head_dim": 16}
IMAGE = SIZES | {"image_size": 32, "patch_size": 8}
SEQ2SEQ = {"d_model": 32, "vocab_size": 99, "pad_token_id": 0, "decoder_start_token_id": 1} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 48}.items()
}
STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}
WAVE = SIZES | {"conv_dim": [8, 8], "conv_stride": [5, 2], "conv_kernel": [10, 3], "num_conv_pos_embeddings": 16}
TOWERS = {"text_config": TEXT, "vision_config": IMAGE}
# Each has its settings, and the kinds of input that it takes.
MODELS = {
    **dict.fromkeys(["bert", "roberta", "albert", "electra", "deberta-v2", "mpnet", "modernbert"], (TEXT, "text")),
    **dict.fromkeys(["gpt2", "gpt_neox", "bloom", "falcon", "phi"], (TEXT, "text")),
    **dict.fromkeys(["llama", "mistral", "qwen2", "qwen3", "gemma2", "mixtral"], (DECODER, "text")),
    "distilbert": ({"dim": 32, "n_layers": 2, "n_heads": 2, "hidden_dim": 48, "vocab_size": 99}, "text"),
    "opt": (TEXT | {"ffn_dim": 48, "word_embed_proj_dim": 32}, "text"),
    "mamba": ({"hidden_size": 32, "num_hidden_layers": 1, "state_size": 4, "vocab_size": 99}, "text"),
    "t5": ({"d_model": 32, "d_kv": 16, "d_ff": 48, "num_layers": 1, "num_heads": 2, "vocab_size": 99}, "text decoder"),
    **dict.fromkeys(["bart", "marian"], (SEQ2SEQ, "text decoder")),
    **dict.fromkeys(["vit", "deit", "dinov2"], (IMAGE, "image")),
    "beit": (IMAGE | {"use_relative_position_bias": True}, "image"),
    "swin": ({"image_size": 32, "embed_dim": 8, "depths": [2, 1], "num_heads": [1, 2], "window_size": 4}, "image"),
    "convnext": (STAGES | {"num_stages": 2}, "image"),
    "resnet": (STAGES | {"embedding_size": 8}, "image"),
    "mobilenet_v2": ({"depth_multiplier": 0.25, "image_size": 32}, "image"),
    "segformer": (STAGES | {"num_encoder_blocks": 2, "num_attention_heads": [1, 2], "sr_ratios": [2, 1]}, "image"),
    "efficientnet": (
        {"width_coefficient": 0.1, "depth_coefficient": 0.1, "hidden_dim": 128, "image_size": 32},
        "image",
    ),
    **dict.fromkeys(["clip", "siglip"], (TOWERS, "text image")),
    "whisper": (SEQ2SEQ | {"num_mel_bins": 8, "max_source_positions": 10, "eos_token_id": 2}, "features decoder"),
    **dict.fromkeys(["wav2vec2", "hubert"], (WAVE, "wave")),
    "audio-spectrogram-transformer": (SIZES | {"max_length": 36, "num_mel_bins": 26}, "spectrogram"),
}
QUICK = ["bert", "t5", "resnet"]


def inputs_of(kinds):
    mask = torch.tensor([[1] * 7, [1] * 5 + [0] * 2])
    all_inputs = {
        "text": {"input_ids": torch.randint(3, 99, (2, 7)), "attention_mask": mask},
        "decoder": {"decoder_input_ids": torch.randint(3, 99, (2, 4))},
        "image": {"pixel_values": torch.randn(2, 3, 32, 32)},
        "features": {"input_features": torch.randn(2, 8, 20)},
        "wave": {"input_values": torch.randn(2, 300)},
        "spectrogram": {"input_values": torch.randn(2, 36, 26)},
    }
    return {name: value for kind in kinds.split() for name, value in all_inputs[kind].items()}


def with_lively_weights(model):
    """transformers starts most weights so near 0 or 1 that a wrong op would hardly show."""
    for name, values in model.state_dict().items():
        if values.is_floating_point() and values.ndim > 1:
            values.normal_(0, values[0].numel() ** -0.5)
        elif values.is_floating_point():
            values += torch.rand(values.shape) / 2 - (0 if "running_var" in name else 0.25)
    return model.eval()


def test_there_are_forty():
    assert len(MODELS) == 40


def model_and_inputs(name):
    settings, kinds = MODELS[name]
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(name, **settings))
    return with_lively_weights(model), inputs_of(kinds)


@pytest.mark.filterwarnings("ignore:Dynamo detected", "error:PyTorch cannot compile")
@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.large] * (name not in QUICK)) for name in MODELS if name != "mixtral"],
)
def test_it_gives_pytorchs_values(name, captured):
    model, inputs = model_and_inputs(name)
    with torch.no_grad():
        expected = model(**inputs)
        found = torch.compile(model, backend="gpuffn")(**inputs)
    tensors = [key for key, value in expected.items() if torch.is_tensor(value)]
    assert_same([found[key] for key in tensors], [expected[key] for key in tensors], 1e-3)
    assert captured


@pytest.mark.large
def test_mixtral_is_refused_by_its_experts():
    model, inputs = model_and_inputs("mixtral")
    with pytest.raises(gf.UnsupportedError, match=r"aten\.histc.* layers\.0\.mlp\.experts \(MixtralExperts\)"):
        torch.compile(model, backend="gpuffn")(**inputs)
