import json
from typing import Any, NamedTuple

import gguf
import numpy as np
import tokenizers
import torch
import transformers
from PIL import Image

from tests.support import tiny_models

ANSWER = [72, 101, 33, 7]


class Oracle(NamedTuple):
    model: Any
    processor: Any

    def inputs(self, messages):
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        return self.processor.apply_chat_template(messages, **options)

    def logits(self, messages):
        """Before each token of `ANSWER`."""
        inputs = self.inputs(messages)
        length = inputs["input_ids"].shape[1]
        with torch.no_grad():
            result = self.model.generate(
                **inputs,
                max_new_tokens=len(ANSWER),
                do_sample=False,
                prefix_allowed_tokens_fn=lambda _, ids: [ANSWER[len(ids) - length]],
                output_logits=True,
                return_dict_in_generate=True,
            )
        return torch.cat(result.logits).numpy()


def answered(model, messages, **options):
    """Our logits before each token of `ANSWER`, and the completion."""
    seen = []

    def force(history, logits):
        seen.append(logits.copy())
        return np.where(np.arange(len(logits)) == ANSWER[len(seen) - 1], 0, -np.inf)

    completion = model.chat(messages, max_tokens=len(ANSWER), logits_hook=force, **options)
    return np.array(seen), completion


def picture(width, height, seed=0):
    """Smooth colours with some noise, so that both the resizing and the place of each patch show."""
    rng = np.random.default_rng([seed, width, height])
    coarse = Image.fromarray(rng.integers(0, 256, (5, 7, 3), np.uint8)).resize((width, height), Image.BICUBIC)
    return Image.fromarray(np.clip(np.asarray(coarse) + rng.normal(0, 20, (height, width, 3)), 0, 255).astype(np.uint8))


def user(*content):
    parts = [
        {"type": "text", "text": each} if isinstance(each, str) else {"type": "image", "image": each}
        for each in content
    ]
    return {"role": "user", "content": parts}


def template(image, text="part.text"):
    """A chat template that writes `image` for an image, and the Jinja expression `text` for a text."""
    return (
        "{% for message in messages %}<|im_start|>{{ message.role }}\n"
        "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
        f"{{% if part.type == 'image' %}}{image}{{% else %}}{{{{ {text} }}}}{{% endif %}}"
        "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


def tokenizer_with(folder, specials, **named):
    """The tiny tokenizer with more special tokens. `named` gives some of them their roles."""
    tiny_models.write_tokenizer(folder)
    core = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    core.add_special_tokens(specials)
    return transformers.TokenizersBackend(
        tokenizer_object=core, bos_token="<|begin|>", eos_token="<|im_end|>", extra_special_tokens=named
    )


def saved(folder, config, processor):
    model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager")
    tiny_models.randomized(model).save_pretrained(folder)
    processor.save_pretrained(folder)
    return Oracle(model, processor)


def write_tower(folder, path, projector, tensors, add_keys):
    """An mmproj as llama.cpp's converter writes it. `tensors` have transformers' names, or else the file's own."""
    config = transformers.AutoConfig.from_pretrained(folder)
    vision = config.vision_config
    processor = json.loads((folder / "processor_config.json").read_bytes())["image_processor"]
    layers = getattr(vision, "num_hidden_layers", None) or getattr(vision, "depth", 0)
    writer = gguf.GGUFWriter(path, "clip")
    writer.add_type(gguf.GGUFType.MMPROJ)
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type(projector)
    writer.add_vision_projection_dim(config.text_config.hidden_size)
    writer.add_vision_block_count(layers)
    writer.add_vision_image_mean([float(each) for each in processor["image_mean"]])
    writer.add_vision_image_std([float(each) for each in processor["image_std"]])
    add_keys(writer, config, processor)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, max(1, layers))
    for name, values in tensors.items():
        own = name if name.startswith(("v.", "mm.")) else names.get_name(name, try_suffixes=(".weight", ".bias"))
        writer.add_tensor(own, np.ascontiguousarray(values, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def add_siglip_keys(writer, vision):
    writer.add_vision_image_size(vision.image_size)
    writer.add_vision_patch_size(vision.patch_size)
    writer.add_vision_embedding_length(vision.hidden_size)
    writer.add_vision_feed_forward_length(vision.intermediate_size)
    writer.add_vision_head_count(vision.num_attention_heads)
    writer.add_vision_attention_layernorm_eps(vision.layer_norm_eps)
    writer.add_vision_use_gelu(True)
