"""References in float64, on weights that the gguf package decodes. Nothing here uses gpuffn's code."""

import gguf
import numpy as np

import gpuffn as gf


def ggml_type(dtype):
    return gguf.GGMLQuantizationType[dtype.upper()]


def gguf_values(blocks, dtype, columns):
    with np.errstate(all="ignore"):
        return gguf.quants.dequantize(blocks, ggml_type(dtype))[:, :columns].astype(np.float64)


def random_blocks(rng, dtype, rows, columns):
    """Random bytes, redrawn for each block until its values are finite and of a usual size."""
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[ggml_type(dtype)]
    if block_size == 1:
        return gguf.quants.quantize(rng.normal(size=(rows, columns)).astype("f4"), ggml_type(dtype)).view(np.uint8)
    count, kept = rows * -(-columns // block_size), np.empty((0, block_bytes), np.uint8)
    while len(kept) < count:
        blocks = rng.integers(0, 256, (8 * count + 64, block_bytes), np.uint8)
        largest = np.abs(gguf_values(blocks, dtype, block_size)).max(axis=1)
        kept = np.concatenate([kept, blocks[(largest > 0.1) & (largest < 4)]])
    return kept[:count].reshape(rows, -1)


def random_weight(rng, dtype, rows, columns, device=None):
    """A weight, and its values."""
    blocks = random_blocks(rng, dtype, rows, columns)
    return gf.weight_from_blocks(blocks, dtype, (rows, columns), device=device), gguf_values(blocks, dtype, columns)


def silu(x):
    return x * 0.5 * (1 + np.tanh(x / 2))


def gelu(x):
    return x * 0.5 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


def ffn(x, gate, up, activation=silu):
    x = np.asarray(x, np.float64)
    return activation(x @ gate.T) * (x @ up.T)


def inv_rms(x, eps=1e-6):
    return 1 / np.sqrt(np.mean(np.asarray(x, np.float64) ** 2, axis=-1, keepdims=True) + eps)
