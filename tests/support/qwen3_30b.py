"""A GGUF with the shapes and dtypes of Qwen3-30B-A3B in Q4_K_M. It is a sparse file, whose weights are all zero."""

import math
import os

import gguf
import numpy as np

HIDDEN = 2048
VOCABULARY = 151936
EXPERTS = 128
CHOSEN = 8
WIDTH = 768
F32 = gguf.GGMLQuantizationType.F32
Q4_K = gguf.GGMLQuantizationType.Q4_K
Q6_K = gguf.GGMLQuantizationType.Q6_K


def _tensors(layers):
    yield "token_embd", (VOCABULARY, HIDDEN), Q4_K
    yield "output", (VOCABULARY, HIDDEN), Q6_K
    yield "output_norm", (HIDDEN,), F32
    for layer in range(layers):
        wider = Q6_K if layer % 2 == 0 else Q4_K
        for name, shape, dtype in [
            ("attn_norm", (HIDDEN,), F32),
            ("attn_q", (4096, HIDDEN), Q4_K),
            ("attn_k", (512, HIDDEN), Q4_K),
            ("attn_v", (512, HIDDEN), wider),
            ("attn_q_norm", (128,), F32),
            ("attn_k_norm", (128,), F32),
            ("attn_output", (HIDDEN, 4096), Q4_K),
            ("ffn_norm", (HIDDEN,), F32),
            ("ffn_gate_inp", (EXPERTS, HIDDEN), F32),
            ("ffn_gate_exps", (EXPERTS, WIDTH, HIDDEN), Q4_K),
            ("ffn_up_exps", (EXPERTS, WIDTH, HIDDEN), Q4_K),
            ("ffn_down_exps", (EXPERTS, HIDDEN, WIDTH), wider),
        ]:
            yield f"blk.{layer}.{name}", shape, dtype


def write_qwen3_30b(path, layers=48):
    """Returns the bytes of each tensor, by its name."""
    writer = gguf.GGUFWriter(path, "qwen3moe")
    writer.add_block_count(layers)
    writer.add_context_length(40960)
    writer.add_embedding_length(HIDDEN)
    writer.add_feed_forward_length(6144)
    writer.add_head_count(32)
    writer.add_head_count_kv(4)
    writer.add_key_length(128)
    writer.add_value_length(128)
    writer.add_rope_freq_base(1e6)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_expert_count(EXPERTS)
    writer.add_expert_used_count(CHOSEN)
    writer.add_expert_feed_forward_length(WIDTH)
    sizes = {}
    for name, shape, dtype in _tensors(layers):
        block_values, block_bytes = gguf.GGML_QUANT_SIZES[dtype]
        sizes[name] = math.prod(shape) // block_values * block_bytes
        writer.add_tensor_info(f"{name}.weight", shape, np.dtype(np.float32), sizes[name], dtype)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    os.truncate(path, path.stat().st_size + writer.data_alignment + sum(sizes.values()))
    return sizes
