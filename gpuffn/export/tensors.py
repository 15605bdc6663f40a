"""A checkpoint's tensors, changed as llama.cpp expects them for its architecture."""

from dataclasses import replace

import numpy as np

from gpuffn.checks import Array
from gpuffn.io.checkpoint import StoredTensor
from gpuffn.models.config import DecoderConfig
from gpuffn.models.qwen3_5 import Qwen35Config
from gpuffn.models.row_orders import interleaving, tiling


def from_values(name: str, values: Array) -> StoredTensor:
    data = np.asarray(values, np.float32).view(np.uint8)
    return StoredTensor(name, values.shape, "f32", lambda *_: data)


def _reordered(stored: StoredTensor, order: Array, columns: bool = False) -> StoredTensor:
    """Row i of the result is row `order[i]`."""
    if columns or len(stored.shape) == 1:
        return stored.mapped(lambda values: values[:, order])

    def read(start: int, stop: int) -> Array:
        first, end = int(order[start:stop].min()), int(order[start:stop].max()) + 1
        return stored.read(first, end).reshape(end - first, -1).take(order[start:stop] - first, 0).reshape(-1)

    return replace(stored, read=read)


def _delta_net(name: str, stored: StoredTensor, config: Qwen35Config) -> StoredTensor:
    size = 1 if name in ("in_proj_a.weight", "in_proj_b.weight", "A_log", "dt_bias") else config.linear_value_head_dim
    if name == "norm.weight":
        return stored
    if name == "out_proj.weight":
        return _reordered(stored, tiling(stored.shape[1], config, size), columns=True)
    if name == "conv1d.weight":
        stored = replace(stored, shape=(stored.shape[0], stored.shape[2]))
    stored = _reordered(stored, tiling(stored.shape[0], config, size))
    return stored.mapped(lambda logs: -np.exp(logs)) if name == "A_log" else stored


def as_in_gguf(name: str, stored: StoredTensor, config: DecoderConfig, permuted_heads: int | None) -> StoredTensor:
    """`permuted_heads` is the size of a head, where Q and K are reordered."""
    if isinstance(config, Qwen35Config) and ".linear_attn." in name:
        return _delta_net(name.partition(".linear_attn.")[2], stored, config)
    if permuted_heads and (".q_proj." in name or ".k_proj." in name):
        return _reordered(stored, interleaving(stored.shape[0], permuted_heads))
    if name.endswith("shared_expert_gate.weight"):
        return replace(stored, shape=stored.shape[1:])
    if config.norm_offset and name.endswith("norm.weight"):
        return stored.mapped(lambda values: values + config.norm_offset)
    return stored
