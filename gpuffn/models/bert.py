"""BERT and XLM-RoBERTa: learned positions, attention in both directions, and a LayerNorm after each sublayer."""

from dataclasses import dataclass

from gpuffn import nn
from gpuffn.io.family import Family
from gpuffn.io.gguf_table import GGUFTable, Keys, Rule
from gpuffn.io.shapes import Shapes
from gpuffn.io.tensors import Tensors, renamed
from gpuffn.models.base import TextEncoder
from gpuffn.models.config import GELUS, layer_count, plain_heads
from gpuffn.runtime.tensor import Tensor
from gpuffn.settings import Settings

NAMES = {
    # These are the heads of other tasks, and tables that only count.
    r"^(?!embeddings\.\w+\.|encoder\.|dense\.)": None,
    r"\.gamma$": ".weight",
    r"\.beta$": ".bias",
    r"^embeddings\.LayerNorm": "norm",
    r"^embeddings\.": "",
    r"^encoder\.layer\.": "layers.",
    r"\.attention\.self\.": ".",
    r"\.attention\.output\.dense": ".attention_output",
    r"\.attention\.output\.LayerNorm": ".attention_norm",
    r"\.output\.LayerNorm": ".output_norm",
    r"\.(intermediate|output)\.dense": r".\1",
}


@dataclass(frozen=True, kw_only=True)
class BertConfig:
    vocab_size: int
    type_vocab_size: int
    max_position_embeddings: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    hidden_act: str
    layer_norm_eps: float


def bert_config(settings: Settings, shapes: Shapes, has_types: bool = True) -> BertConfig:
    settings.require("hidden_act", *GELUS)
    settings.require("position_embedding_type", "absolute")
    settings.require("is_decoder", False)
    hidden = settings.integer("hidden_size", 768)
    return BertConfig(
        vocab_size=shapes.of("word_embeddings.weight", None, hidden)[0],
        type_vocab_size=shapes.of("token_type_embeddings.weight", None, hidden)[0] if has_types else 1,
        max_position_embeddings=shapes.of("position_embeddings.weight", None, hidden)[0],
        hidden_size=hidden,
        intermediate_size=shapes.of("layers.0.intermediate.weight", None, hidden)[0],
        num_hidden_layers=layer_count(settings),
        num_attention_heads=settings.integer("num_attention_heads", 12),
        hidden_act=GELUS[settings.get("hidden_act", "gelu")],
        layer_norm_eps=settings.real("layer_norm_eps", 1e-12),
    )


class BertLayer(nn.Module):
    def __init__(self, config: BertConfig) -> None:
        hidden = config.hidden_size
        self.activation = config.hidden_act
        self.qkv = nn.JoinedLinear(hidden, {"query": hidden, "key": hidden, "value": hidden}, label="qkv")
        self.attention = nn.PagedAttention(plain_heads(hidden, config.num_attention_heads, causal=False))
        self.attention_output = nn.Linear(hidden, hidden, label="attention_output")
        self.attention_norm = nn.LayerNorm(hidden, config.layer_norm_eps)
        self.intermediate = nn.Linear(hidden, config.intermediate_size, label="ffn_up")
        self.output = nn.Linear(config.intermediate_size, hidden, label="ffn_down")
        self.output_norm = nn.LayerNorm(hidden, config.layer_norm_eps)

    def __call__(self, x: Tensor, batch: nn.PackedBatch, distance_bias: Tensor | None = None) -> Tensor:
        attended = self.attention(self.qkv(x), batch, distance_bias=distance_bias)
        x = self.attention_norm(self.attention_output(attended, residual=x))
        return self.output_norm(self.output(self.intermediate(x, activation=self.activation), residual=x))


class Bert(TextEncoder):
    def __init__(self, config: BertConfig) -> None:
        self.hidden_size = config.hidden_size
        self.vocabulary = config.vocab_size
        self.max_positions = config.max_position_embeddings
        self.type_count = config.type_vocab_size
        self.word_embeddings = nn.Embedding(self.vocabulary, self.hidden_size)
        self.position_embeddings = nn.Embedding(self.max_positions, self.hidden_size, exact=True)
        self.token_type_embeddings = nn.Embedding(self.type_count, self.hidden_size, exact=True)
        self.norm = nn.LayerNorm(self.hidden_size, config.layer_norm_eps)
        self.layers = [BertLayer(config) for _ in range(config.num_hidden_layers)]

    def __call__(self, batch: nn.PackedBatch) -> Tensor:
        x = self.word_embeddings(batch) + self.token_type_embeddings(batch.types)
        x = self.norm(x + self.position_embeddings(batch.positions))
        for layer in self.layers:
            x = layer(x, batch)
        return x


def without_first_positions(tensors: Tensors, count: int) -> Tensors:
    """Some models number their positions from the one after the padding token's id."""
    table = tensors.get("position_embeddings.weight")
    if not table or len(table.shape) != 2:
        return tensors
    first = min(count, table.row_count)
    return tensors | {"position_embeddings.weight": table.rows(first, table.row_count - first)}


def _convert_bert(tensors: Tensors, settings: Settings) -> Tensors:
    return renamed(tensors, NAMES)


def _convert_roberta(tensors: Tensors, settings: Settings) -> Tensors:
    return without_first_positions(renamed(tensors, NAMES), settings.integer("pad_token_id", 1, 0) + 1)


def _write_types(config: BertConfig) -> Keys:
    return {"attention.causal": False, "tokenizer.ggml.token_type_count": config.type_vocab_size}


_GGUF = GGUFTable(
    architecture="bert",
    keys={
        "block_count": "num_hidden_layers",
        "context_length": "max_position_embeddings",
        "embedding_length": "hidden_size",
        "feed_forward_length": "intermediate_size",
        "attention.head_count": "num_attention_heads",
        "attention.layer_norm_epsilon": "layer_norm_eps",
    },
    tensors={
        "token_embd": "word_embeddings",
        "position_embd": "position_embeddings",
        "token_types": "token_type_embeddings",
        "token_embd_norm": "norm",
        "cls": "dense.0",
        "cls.output": "dense.1",
        "blk.N.attn_q": "layers.N.query",
        "blk.N.attn_k": "layers.N.key",
        "blk.N.attn_v": "layers.N.value",
        "blk.N.attn_output": "layers.N.attention_output",
        "blk.N.attn_output_norm": "layers.N.attention_norm",
        "blk.N.ffn_up": "layers.N.intermediate",
        "blk.N.ffn_down": "layers.N.output",
        "blk.N.layer_output_norm": "layers.N.output_norm",
    },
    rules=[Rule(write=_write_types)],
    causal=False,
)
FAMILIES = [
    Family("bert", bert_config, Bert, [_GGUF], prefix="bert.", convert=_convert_bert),
    Family("xlm-roberta", bert_config, Bert, [_GGUF], prefix="roberta.", convert=_convert_roberta),
]
