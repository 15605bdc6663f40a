"""MPNet: BERT with no token types, and with a learned bias on its scores for how far a key is from its query."""

import math

import numpy as np

from gpuffn import nn
from gpuffn.checks import Array
from gpuffn.io.family import Family
from gpuffn.io.shapes import Shapes
from gpuffn.io.tensors import Tensors, renamed
from gpuffn.models import bert
from gpuffn.models.base import TextEncoder
from gpuffn.runtime.tensor import Tensor
from gpuffn.settings import Settings

_BUCKETS = 32
_FARTHEST = 128
_FIRST_POSITION = 2
_NAMES = {
    r"^encoder\.relative_attention_bias": "relative_attention_bias",
    r"\.attention\.attn\.q\.": ".query.",
    r"\.attention\.attn\.k\.": ".key.",
    r"\.attention\.attn\.v\.": ".value.",
    r"\.attention\.attn\.o\.": ".attention_output.",
    r"\.attention\.LayerNorm": ".attention_norm",
}


def mpnet_config(settings: Settings, shapes: Shapes) -> bert.BertConfig:
    settings.require("relative_attention_num_buckets", _BUCKETS)
    return bert.bert_config(settings, shapes, has_types=False)


def _buckets(distances: Array) -> Array:
    """Half of the buckets are for later keys. In each half, near keys have one each, and far ones share them."""
    half = _BUCKETS // 2
    near = half // 2
    sizes = np.abs(distances)
    # Some distances lie on the edge of a bucket. In f32, as the model was trained, they fall into the upper one.
    doublings = np.log2(np.maximum(sizes, near) / near)
    far = near + np.floor(doublings / math.log2(_FARTHEST / near) * (half - near)).astype(int)
    return np.where(sizes < near, sizes, np.minimum(far, half - 1)) + np.where(distances > 0, half, 0)


class MPNet(TextEncoder):
    def __init__(self, config: bert.BertConfig) -> None:
        self.hidden_size = config.hidden_size
        self.vocabulary = config.vocab_size
        self.max_positions = config.max_position_embeddings
        self.word_embeddings = nn.Embedding(self.vocabulary, self.hidden_size)
        self.position_embeddings = nn.Embedding(self.max_positions, self.hidden_size, exact=True)
        self.norm = nn.LayerNorm(self.hidden_size, config.layer_norm_eps)
        self.relative_attention_bias = nn.Embedding(_BUCKETS, config.num_attention_heads, exact=True)
        self.layers = [bert.BertLayer(config) for _ in range(config.num_hidden_layers)]

    def __call__(self, batch: nn.PackedBatch) -> Tensor:
        x = self.norm(self.word_embeddings(batch) + self.position_embeddings(batch.positions))
        distances = np.arange(1 - len(x), len(x))
        distance_bias = self.relative_attention_bias(_buckets(distances)).T
        for layer in self.layers:
            x = layer(x, batch, distance_bias)
        return x


def _convert(tensors: Tensors, settings: Settings) -> Tensors:
    return bert.without_first_positions(renamed(tensors, bert.NAMES | _NAMES), _FIRST_POSITION)


# llama.cpp has no such architecture, so there is no GGUF table.
FAMILIES = [Family("mpnet", mpnet_config, MPNet, prefix="mpnet.", convert=_convert)]
