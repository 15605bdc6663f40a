import ml_dtypes  # noqa: F401 (teaches NumPy bfloat16)
import transformers
from safetensors.numpy import load_file

from tests.support.tiny_models import tiny_config
from tests.support.towers import common

VARIANTS = ["smolvlm"]
SIGLIP = {"hidden_size": 48, "intermediate_size": 72, "num_hidden_layers": 2, "num_attention_heads": 4}


def build(variant, folder):
    places = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]  # The others are plain text.
    specials = ["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>", *places]
    tokenizer = common.tokenizer_with(folder, specials)
    config = transformers.Idefics3Config(
        text_config=tiny_config("llama", vocab_size=len(tokenizer), max_position_embeddings=2048).to_dict(),
        vision_config=SIGLIP | {"image_size": 24, "patch_size": 4},
        scale_factor=2,
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=0,
    )
    images = transformers.Idefics3ImageProcessorPil(size={"longest_edge": 72}, max_image_size={"longest_edge": 24})
    processor = transformers.Idefics3Processor(images, tokenizer, 9, common.template("<image>"))
    return common.saved(folder, config, processor)


def write_mmproj(folder, path):
    def add_keys(writer, config, processor):
        common.add_siglip_keys(writer, config.vision_config)
        writer.add_vision_projector_scale_factor(config.scale_factor)
        writer.add_vision_preproc_image_size(processor["size"]["longest_edge"])

    stored = load_file(folder / "model.safetensors")
    tensors = {name: values for name, values in stored.items() if "vision_model" in name or "connector" in name}
    return common.write_tower(folder, path, "idefics3", tensors, add_keys)
