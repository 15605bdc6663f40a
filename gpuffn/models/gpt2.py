"""GPT-2: learned positions, a LayerNorm before each sublayer, and an MLP with no gate."""

from dataclasses import dataclass, field

from gpuffn import nn
from gpuffn.io.family import Family
from gpuffn.io.gguf_table import MAX_LAYERS, GGUFTable
from gpuffn.io.shapes import Shapes
from gpuffn.io.tensors import Tensors, renamed, transposed
from gpuffn.models.base import Decoder
from gpuffn.models.config import GELUS, plain_heads
from gpuffn.runtime.tensor import Tensor
from gpuffn.settings import Settings


@dataclass(frozen=True, kw_only=True)
class GPT2Config:
    vocab_size: int
    n_positions: int
    n_embd: int
    n_inner: int
    n_layer: int
    n_head: int
    layer_norm_epsilon: float
    activation: str
    tie_word_embeddings: bool = field(compare=False)


def gpt2_config(settings: Settings, shapes: Shapes) -> GPT2Config:
    settings.require("activation_function", *GELUS)
    settings.require("scale_attn_weights", True)
    settings.require("scale_attn_by_inverse_layer_idx", False)
    settings.require("add_cross_attention", False)
    hidden = settings.integer("n_embd", 768)
    return GPT2Config(
        vocab_size=shapes.of("wte.weight", None, hidden)[0],
        n_positions=shapes.of("wpe.weight", None, hidden)[0],
        n_embd=hidden,
        n_inner=shapes.of("h.0.mlp.c_fc.weight", None, hidden)[0],
        n_layer=settings.integer("n_layer", 12, maximum=MAX_LAYERS),
        n_head=settings.integer("n_head", 12),
        layer_norm_epsilon=settings.real("layer_norm_epsilon", 1e-5),
        activation=GELUS[settings.get("activation_function", "gelu_new")],
        tie_word_embeddings=bool(settings.get("tie_word_embeddings", True)),
    )


class Attention(nn.Module):
    def __init__(self, config: GPT2Config) -> None:
        self.c_attn = nn.Linear(config.n_embd, 3 * config.n_embd, label="qkv")
        self.attention = nn.PagedAttention(plain_heads(config.n_embd, config.n_head))
        self.c_proj = nn.Linear(config.n_embd, config.n_embd, label="attention_output")

    def __call__(self, x: Tensor, batch: nn.Batch, *, residual: Tensor) -> Tensor:
        return self.c_proj(self.attention(self.c_attn(x), batch), residual=residual)


class MLP(nn.Module):
    def __init__(self, config: GPT2Config) -> None:
        self.activation = config.activation
        self.c_fc = nn.Linear(config.n_embd, config.n_inner, label="ffn_up")
        self.c_proj = nn.Linear(config.n_inner, config.n_embd, label="ffn_down")

    def __call__(self, x: Tensor, *, residual: Tensor) -> Tensor:
        return self.c_proj(self.c_fc(x, activation=self.activation), residual=residual)


class Block(nn.Module):
    def __init__(self, config: GPT2Config) -> None:
        self.ln_1 = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon)
        self.attn = Attention(config)
        self.ln_2 = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon)
        self.mlp = MLP(config)

    def __call__(self, x: Tensor, batch: nn.Batch) -> Tensor:
        x = self.attn(self.ln_1(x), batch, residual=x)
        return self.mlp(self.ln_2(x), residual=x)


class GPT2(Decoder):
    def __init__(self, config: GPT2Config) -> None:
        self.max_positions = config.n_positions
        self.wte = nn.Embedding(config.vocab_size, config.n_embd)
        self.wpe = nn.Embedding(config.n_positions, config.n_embd, exact=True)
        self.h = [Block(config) for _ in range(config.n_layer)]
        self.ln_f = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon)
        self.lm_head = nn.Linear(config.n_embd, config.vocab_size, bias=False, label="head")
        if config.tie_word_embeddings:
            self.lm_head.weight = self.wte.weight

    # The modules keep transformers' names, by which PEFT knows them too.
    layers = property(lambda self: self.h)
    norm = property(lambda self: self.ln_f)

    def __call__(self, batch: nn.Batch) -> Tensor:
        x = self.wte(batch) + self.wpe(batch.positions)
        for block in self.h:
            x = block(x, batch)
        return x


def _convert(tensors: Tensors, settings: Settings) -> Tensors:
    """Its projections are stored as [in, out], and older files have the causal mask among them."""
    return transposed(renamed(tensors, {r"\.attn\.(masked_)?bias$": None}), r"\.c_\w+\.weight$")


_GGUF = GGUFTable(
    architecture="gpt2",
    keys={
        "block_count": "n_layer",
        "context_length": "n_positions",
        "embedding_length": "n_embd",
        "feed_forward_length": "n_inner",
        "attention.head_count": "n_head",
        "attention.layer_norm_epsilon": "layer_norm_epsilon",
    },
    tensors={
        "token_embd": "wte",
        "position_embd": "wpe",
        "output_norm": "ln_f",
        "output": "lm_head",
        "blk.N.attn_norm": "h.N.ln_1",
        "blk.N.attn_qkv": "h.N.attn.c_attn",
        "blk.N.attn_output": "h.N.attn.c_proj",
        "blk.N.ffn_norm": "h.N.ln_2",
        "blk.N.ffn_up": "h.N.mlp.c_fc",
        "blk.N.ffn_down": "h.N.mlp.c_proj",
    },
)
FAMILIES = [Family("gpt2", gpt2_config, GPT2, [_GGUF], prefix="transformer.", convert=_convert)]
