import transformers
from safetensors.numpy import load_file

from tests.support.tiny_models import tiny_config
from tests.support.towers import common

VARIANTS = ["qwen3.5"]
MARKER = "<|vision_start|><|image_pad|><|vision_end|>"
# A few of the 16 pairs follow the row or the column, so that the default sections give other logits.
ROPE = {"rope_theta": 50.0, "partial_rotary_factor": 1.0, "mrope_section": [13, 2, 1]}
_VISION = {
    "depth": 2,
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_heads": 2,
    "patch_size": 4,
    "num_position_embeddings": 49,
}
_MMPROJ_MERGER = {"norm": "v.post_ln", "linear_fc1": "mm.0", "linear_fc2": "mm.2"}


class Qwen3VLProcessor(transformers.Qwen3VLProcessor):
    """Without the processor for videos, which needs torchvision."""

    image_token = "<|image_pad|>"
    video_token = "<|video_pad|>"
    vision_start_token = "<|vision_start|>"
    vision_end_token = "<|vision_end|>"

    @classmethod
    def get_attributes(cls):
        return ["image_processor", "tokenizer"]

    def __init__(self, image_processor, tokenizer, chat_template):
        self.image_token_id = tokenizer.convert_tokens_to_ids(self.image_token)
        transformers.ProcessorMixin.__init__(self, image_processor, tokenizer, chat_template=chat_template)


def build(variant, folder):
    specials = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
    tokenizer = common.tokenizer_with(folder, specials)
    start, end, image, video = tokenizer.convert_tokens_to_ids(specials)
    text = tiny_config(variant, vocab_size=len(tokenizer), max_position_embeddings=2048, rope_parameters=ROPE)
    kind = transformers.Qwen3_5MoeConfig if "moe" in variant else transformers.Qwen3_5Config
    config = kind(
        text_config=text.to_dict(),
        vision_config=_VISION | {"out_hidden_size": text.hidden_size},
        vision_start_token_id=start,
        vision_end_token_id=end,
        image_token_id=image,
        video_token_id=video,
    )
    images = transformers.Qwen2VLImageProcessorPil(
        size={"shortest_edge": 20 * 64, "longest_edge": 50 * 64}, patch_size=4
    )
    return common.saved(folder, config, Qwen3VLProcessor(images, tokenizer, common.template(MARKER)))


def write_mmproj(folder, path, deepstack=False, limits=True):
    tensors = {}
    for name, values in load_file(folder / "model.safetensors").items():
        name = name[name.find("visual.") :]
        if name == "visual.patch_embed.proj.weight":
            tensors["v.patch_embd.weight"] = values[:, :, 0]
            tensors["v.patch_embd.weight.1"] = values[:, :, 1]
        elif name.startswith("visual.merger."):
            layer, kind = name.split(".")[2:]
            tensors[f"{_MMPROJ_MERGER[layer]}.{kind}"] = values
        elif name.startswith("visual."):
            tensors[name] = values

    def add_keys(writer, config, processor):
        vision = config.vision_config
        writer.add_vision_image_size(int(vision.num_position_embeddings**0.5) * vision.patch_size)
        writer.add_vision_patch_size(vision.patch_size)
        writer.add_vision_embedding_length(vision.hidden_size)
        writer.add_vision_feed_forward_length(vision.intermediate_size)
        writer.add_vision_head_count(vision.num_heads)
        writer.add_vision_attention_layernorm_eps(config.text_config.rms_norm_eps)
        writer.add_vision_use_gelu(True)
        writer.add_vision_spatial_merge_size(vision.spatial_merge_size)
        writer.add_vision_is_deepstack_layers([deepstack] * vision.depth)
        if limits:
            writer.add_vision_min_pixels(processor["size"]["shortest_edge"])
            writer.add_vision_max_pixels(processor["size"]["longest_edge"])

    return common.write_tower(folder, path, "qwen3vl_merger", tensors, add_keys)
