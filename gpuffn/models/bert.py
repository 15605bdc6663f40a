"""BERT and XLM-RoBERTa: learned positions, attention in both directions, and a LayerNorm after each sublayer."""

from dataclasses import dataclass

from gpuffn.errors import FileError
from gpuffn.io.loader import Loader
from gpuffn.kernels.kv_cache import MAX_HEAD_SIZE, Heads
from gpuffn.models.batch import Batch, Packing
from gpuffn.models.config import layer_count
from gpuffn.models.layers import Embedding, Linear
from gpuffn.models.packed_attention import packed_attention
from gpuffn.nn.module import Module, Parameter
from gpuffn.ops.norms import layer_norm
from gpuffn.runtime.tensor import Tensor
from gpuffn.settings import Settings
from gpuffn.verify.proof import proven
from gpuffn.verify.uses import OpUse

_ACTIVATIONS = {"gelu": "gelu_erf", "gelu_new": "gelu", "gelu_pytorch_tanh": "gelu"}


@dataclass(frozen=True)
class BertConfig:
    hidden_size: int
    num_hidden_layers: int
    hidden_act: str
    layer_norm_eps: float
    heads: Heads


def bert_config(settings: Settings) -> BertConfig:
    settings.require("hidden_act", *_ACTIVATIONS)
    settings.require("position_embedding_type", "absolute")
    settings.require("is_decoder", False)
    hidden, count = settings.integer("hidden_size", 768), settings.integer("num_attention_heads", 12)
    if hidden % count or (size := hidden // count) > MAX_HEAD_SIZE:
        raise FileError(f"{settings.origin}: {count} heads of at most {MAX_HEAD_SIZE} cannot make up {hidden}")
    activation, eps = _ACTIVATIONS[settings.get("hidden_act", "gelu")], settings.real("layer_norm_eps", 1e-12)
    return BertConfig(
        hidden, layer_count(settings), activation, eps, Heads(count, count, size, size**-0.5, causal=False)
    )


class LayerNorm(Module):
    def __init__(self, config: BertConfig, weights: Loader) -> None:
        self.weight, self.bias = (
            Parameter(weights.values(name, config.hidden_size), device=weights.device) for name in ("weight", "bias")
        )
        self.eps = config.layer_norm_eps

    def __call__(self, x: Tensor) -> Tensor:
        with proven(x.device, OpUse("LayerNorm")):
            return layer_norm(x, self.weight, self.bias, self.eps)


class BertLayer(Module):
    def __init__(self, config: BertConfig, weights: Loader) -> None:
        self.config, hidden, attention = config, config.hidden_size, weights["attention"]
        projections = dict.fromkeys(["query", "key", "value"], hidden)
        self.qkv = Linear.load(attention["self"], projections, hidden, label="qkv")
        self.attention_output = Linear.load(attention["output"], {"dense": hidden}, hidden, label="attention_output")
        self.attention_norm = LayerNorm(config, attention["output.LayerNorm"])
        self.intermediate = Linear.load(weights["intermediate"], {"dense": None}, hidden, label="ffn_up")
        self.output = Linear.load(
            weights["output"], {"dense": hidden}, self.intermediate.out_features, label="ffn_down"
        )
        self.output_norm = LayerNorm(config, weights["output.LayerNorm"])

    def __call__(self, x: Tensor, packing: Packing) -> Tensor:
        heads = self.config.heads
        qkv = self.qkv(x).reshape(len(x), 3, heads.count, heads.size)
        h = packed_attention(qkv[:, 0], qkv[:, 1], qkv[:, 2], packing, heads)
        x = self.attention_norm(self.attention_output(h, residual=x))
        return self.output_norm(self.output(self.intermediate(x, activation=self.config.hidden_act), residual=x))


class Bert(Module):
    def __init__(self, config: BertConfig, weights: Loader) -> None:
        self.config, tables, hidden = config, weights["embeddings"], config.hidden_size
        self.embed_tokens = Embedding(tables.matrix("word_embeddings", None, hidden))
        self.embed_positions = Embedding(tables.matrix("position_embeddings", None, hidden, exact=True))
        self.embed_types = Embedding(tables.matrix("token_type_embeddings", None, hidden, exact=True))
        self.norm = LayerNorm(config, tables["LayerNorm"])
        self.layers = [BertLayer(config, weights[f"encoder.layer.{i}"]) for i in range(config.num_hidden_layers)]
        self.vocabulary, self.max_positions = self.embed_tokens.weight.shape[0], self.embed_positions.weight.shape[0]
        self.type_count = self.embed_types.weight.shape[0]

    def hidden_states(self, batch: Batch) -> Tensor:
        packing = batch.positions
        assert isinstance(packing, Packing)
        with proven(batch.ids.device, OpUse("elementwise")):
            x = self.embed_tokens(batch) + self.embed_types.rows(packing.types)
            x = self.norm(x + self.embed_positions.rows(packing.positions))
        for layer in self.layers:
            x = layer(x, packing)
        return x
