from typing import ClassVar

import gguf
import numpy as np
import transformers
from safetensors.numpy import load_file

from tests.support.tiny_models import tiny_config
from tests.support.towers import common

VARIANTS = ["gemma4", "gemma4-edge", "gemma4-unified"]
# An mmproj cannot ask for fewer than 280 tokens an image, so the patches are few and small instead.
PATCHES = {"patch_size": 2, "pooling_kernel_size": 2}
TOKEN_SIZE = 4
_ENCODER = PATCHES | {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "position_embedding_size": 560,
}
_AUDIO = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "output_proj_dims": 8}
_TOKENS = {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"}


class ImagesOnly(transformers.Gemma4Processor):
    """The processor without its part for video, which needs torchvision."""

    text_kwargs: ClassVar = {"padding": False}  # The tiny tokenizer has no token for it.

    def __init__(self, image_processor, tokenizer, chat_template):
        vars(self).update(_TOKENS, image_token_id=tokenizer.image_token_id)
        vars(self).update(audio_token=None, boa_token="", eoa_token="")
        transformers.ProcessorMixin.__init__(self, image_processor, tokenizer, chat_template=chat_template)


def _config(variant, tokenizer):
    size = len(tokenizer)
    text = {"vocab_size": size, "max_position_embeddings": 2048, "pad_token_id": 0}
    ids = {f"{name}_id": tokenizer.convert_tokens_to_ids(token) for name, token in _TOKENS.items()}
    if variant == "gemma4-unified":
        return transformers.Gemma4UnifiedConfig(
            text_config=tiny_config("gemma4 unified", **text).to_dict(),
            vision_config=PATCHES | {"mm_embed_dim": 32, "output_proj_dims": 32, "mm_posemb_size": 280},
            audio_config={"audio_embed_dim": 8},
            **ids,
        )
    if variant == "gemma4-edge":
        return transformers.Gemma4Config(
            text_config=tiny_config("gemma4 edge", **text, vocab_size_per_layer_input=size).to_dict(),
            vision_config=_ENCODER | {"use_clipped_linears": True},
            audio_config=_AUDIO,
            **ids,
        )
    return transformers.Gemma4Config(
        text_config=tiny_config("gemma4", **text, use_bidirectional_attention="vision").to_dict(),
        vision_config=_ENCODER | {"standardize": True},
        **ids,
    )


def build(variant, folder):
    tokenizer = common.tokenizer_with(folder, list(_TOKENS.values()), **_TOKENS)
    images = transformers.Gemma4ImageProcessorPil(**PATCHES)
    processor = ImagesOnly(images, tokenizer, common.template("<|image|>", "part.text | trim"))
    oracle = common.saved(folder, _config(variant, tokenizer), processor)
    if variant == "gemma4-edge":
        # Each limit differs, and cuts off some of the values but not most.
        for name, values in oracle.model.state_dict().items():
            if name.endswith(("_min", "_max")):
                values += 1.2 if name.endswith("_max") else -1.2
        oracle.model.save_pretrained(folder)
    if variant == "gemma4-unified":
        # Its own processor needs torchvision. It resizes alike, and then joins each token's patches into one square.
        images.patch_size = TOKEN_SIZE
        images.pooling_kernel_size = 1
        # With other caches, transformers also lets this model's global layers look ahead, which Google's code does not.
        oracle.model.generation_config.cache_implementation = "static"
    return oracle


def _by_channel(values, side):
    """Reorder the last axis from [side, side, 3] to those of a convolution, [3, side, side]."""
    return np.moveaxis(values.reshape(*values.shape[:-1], side, side, 3), -1, -3)


def _encoder_tensor(name, values):
    name = name.replace("model.vision_tower.encoder.", "vision_model.model.").replace(".linear.weight", ".weight")
    if name.endswith("position_embedding_table"):
        name += ".weight"
    if name.endswith("input_proj.weight"):
        values = _by_channel(values, PATCHES["patch_size"])
    return name, values


def _unified_tensor(name, values):
    """The gguf package is too old to know these names."""
    own = name.split(".", 2)[2]
    if own == "pos_embedding":
        return "v.position_embd.weight", values.transpose(1, 0, 2)
    if own in ("patch_dense.weight", "patch_ln1.weight", "patch_ln1.bias"):
        values = _by_channel(values, TOKEN_SIZE).reshape(values.shape)
    stems = {"patch_dense": "embd", "patch_ln1": "norm.1", "patch_ln2": "norm.2", "pos_norm": "norm.3"}
    stem, kind = own.split(".")
    return f"v.patch_{stems[stem]}.{kind}", values


def write_mmproj(folder, path):
    is_unified = transformers.AutoConfig.from_pretrained(folder).model_type == "gemma4_unified"
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, _ENCODER["num_hidden_layers"])
    suffixes = (".weight", ".bias", ".input_min", ".input_max", ".output_min", ".output_max")
    tensors = {}
    for name, values in load_file(folder / "model.safetensors").items():
        if "embed_audio." in name:
            tensors["mm.a.input_projection.weight"] = values
        elif name == "model.audio_tower.output_proj.weight":
            tensors["conformer.output_proj.weight"] = values
        elif "embedding_projection" in name:
            tensors["mm.input_projection.weight"] = values
        elif "vision" in name and is_unified:
            own, changed = _unified_tensor(name, values)
            tensors[own] = changed
        elif "vision" in name:
            own, changed = _encoder_tensor(name, values)
            tensors[names.get_name(own, try_suffixes=suffixes)] = changed

    def add_keys(writer, config, processor):
        writer.add_vision_image_size(224)
        writer.add_vision_patch_size(PATCHES["patch_size"])
        writer.add_vision_projector_scale_factor(PATCHES["pooling_kernel_size"])
        writer.add_vision_embedding_length(_ENCODER["hidden_size"])
        writer.add_vision_feed_forward_length(0 if is_unified else _ENCODER["intermediate_size"])
        writer.add_vision_head_count(0 if is_unified else _ENCODER["num_attention_heads"])
        writer.add_vision_attention_layernorm_eps(1e-6)

    return common.write_tower(folder, path, "gemma4uv" if is_unified else "gemma4v", tensors, add_keys)
