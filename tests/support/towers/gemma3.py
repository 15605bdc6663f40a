import transformers
from safetensors.numpy import load_file

from tests.support.tiny_models import tiny_config
from tests.support.towers import common
from tests.support.towers.smolvlm import SIGLIP

VARIANTS = ["gemma3"]


def build(variant, folder):
    named = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    tokenizer = common.tokenizer_with(folder, list(named.values()), **named)
    # An image's 16 tokens are more than the window of 7, so both of the limits on attention show.
    config = transformers.Gemma3Config(
        text_config=tiny_config("gemma3", vocab_size=len(tokenizer), max_position_embeddings=2048).to_dict(),
        vision_config=SIGLIP | {"image_size": 48, "patch_size": 3, "vision_use_head": False},
        mm_tokens_per_image=16,
        boi_token_index=tokenizer.boi_token_id,
        eoi_token_index=tokenizer.eoi_token_id,
        image_token_index=tokenizer.image_token_id,
    )
    images = transformers.Gemma3ImageProcessorPil(size={"height": 48, "width": 48})
    processor = transformers.Gemma3Processor(
        images, tokenizer, common.template("<start_of_image>", "part.text | trim"), 16
    )
    return common.saved(folder, config, processor)


def write_mmproj(folder, path):
    tensors = {}
    for name, values in load_file(folder / "model.safetensors").items():
        name = name.removeprefix("model.").replace("_weight", ".weight")
        if name.startswith("vision_tower."):
            tensors["vision_tower.vision_model." + name.removeprefix("vision_tower.").removeprefix("vision_model.")] = (
                values
            )
        elif name.startswith("multi_modal_projector."):
            tensors[name] = values + 1 if "soft_emb_norm" in name else values

    def add_keys(writer, config, processor):
        common.add_siglip_keys(writer, config.vision_config)

    return common.write_tower(folder, path, "gemma3", tensors, add_keys)
