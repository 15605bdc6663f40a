"""A `RandomLlama` as a file that llama.cpp loads too."""

import gguf
import numpy as np

from tests.support.oracles import ggml_type


def write_gguf(checkpoint, path, tokenizer_from=None):
    """`tokenizer_from` is a GGUF with a vocabulary of the same size."""
    shape, writer = checkpoint.shape, gguf.GGUFWriter(path, "llama")
    writer.add_block_count(shape.layers)
    writer.add_context_length(1024)
    writer.add_embedding_length(shape.hidden)
    writer.add_feed_forward_length(shape.intermediate)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_vocab_size(shape.vocabulary)
    if tokenizer_from:
        for key, field in gguf.GGUFReader(tokenizer_from).fields.items():
            if key.startswith("tokenizer."):
                writer.add_key_value(key, field.contents(), field.types[0], field.types[-1])
    else:
        writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, shape.layers)
    for name, stored in checkpoint.tensors.items():
        data = stored.read(0, stored.shape[0])
        name = names.get_name(name if name.startswith("lm_head") else f"model.{name}", try_suffixes=[".weight"])
        writer.add_tensor(
            name, data.view(np.float32) if stored.dtype == "f32" else data, raw_dtype=ggml_type(stored.dtype)
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
