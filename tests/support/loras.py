"""LoRAs from PEFT, and as llama.cpp's converter would write them."""

import copy

import gguf
import numpy as np
import peft
import torch


def with_peft(oracle, folder, size=0.1, **config):
    """Saves a random LoRA in `folder`, and returns a copy of the model with it."""
    torch.manual_seed(0)
    defaults = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}
    model = peft.get_peft_model(copy.deepcopy(oracle), peft.LoraConfig(**defaults | config))
    for name, values in model.named_parameters():
        if "lora_B" in name:
            values.data.normal_(0, size)
    model.save_pretrained(folder)
    return model.eval()


def write_gguf_lora(model, path, architecture="llama", **keys):
    config, writer = model.config, gguf.GGUFWriter(path, architecture)
    names = gguf.get_tensor_name_map(
        {v: k for k, v in gguf.MODEL_ARCH_NAMES.items()}[architecture], config.num_hidden_layers
    )
    writer.add_type("adapter")
    for key, value in ({"adapter.type": "lora"} | keys).items():
        writer.add_string(key, value)
    writer.add_float32("adapter.lora.alpha", model.peft_config["default"].lora_alpha)
    for name, values in peft.get_peft_model_state_dict(model, save_embedding_layers=False).items():
        module, factor = name.removeprefix("base_model.model.").removesuffix(".weight").split(".lora_")
        values = values.numpy()
        heads = {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads}.get(module[-6:])
        if heads and factor == "B" and architecture == "llama":
            values = np.ascontiguousarray(values.reshape(heads, 2, -1, values.shape[1]).swapaxes(1, 2)).reshape(
                values.shape
            )
        writer.add_tensor(f"{names.get_name(module)}.weight.lora_{factor.lower()}", values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
