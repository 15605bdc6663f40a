"""The orders into which llama.cpp's converter puts the rows of some weights."""

import numpy as np

from gpuffn.checks import Array
from gpuffn.models.config import DecoderConfig
from gpuffn.models.qwen3_5 import Qwen35Config


def interleaving(rows: int, head_size: int) -> Array:
    """The order of Q's or K's rows in which RoPE turns neighbours."""
    return np.arange(rows).reshape(-1, 2, head_size // 2).transpose(0, 2, 1).ravel()


def tiling(rows: int, config: Qwen35Config, size: int) -> Array:
    """The order in which value heads of `size` rows, which come last, use key heads 0, 1, 0, 1."""
    first = rows - config.linear_num_value_heads * size
    values = np.arange(first, rows).reshape(config.linear_num_key_heads, -1, size).transpose(1, 0, 2)
    return np.concatenate([np.arange(first), values.ravel()])


def gguf_orders(
    projection: str, shape: tuple[int, int], config: DecoderConfig, permuted_heads: int | None
) -> list[Array]:
    """For a projection's rows and for its columns: which of transformers' is at each place of the GGUF's.

    `permuted_heads` is the size of a head, where Q and K are reordered.
    """
    orders, name = [np.arange(size) for size in shape], projection.rpartition(".")[2]
    if permuted_heads and name in ("q_proj", "k_proj"):
        orders[0] = interleaving(shape[0], permuted_heads)
    elif isinstance(config, Qwen35Config) and ".linear_attn." in projection:
        axis, size = name == "out_proj", 1 if name in ("in_proj_a", "in_proj_b") else config.linear_value_head_dim
        orders[axis] = tiling(shape[axis], config, size)
    return orders
