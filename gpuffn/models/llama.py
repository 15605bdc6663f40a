"""Llama 2 and 3: pre-norm layers of grouped-query attention with RoPE, and a gated MLP.

Modules have the checkpoint's names, by which they are filled. A `norm=` is applied to a product's input and a
`residual=` is added to its output, both in the product's own dispatch.
"""

from gpuffn import nn
from gpuffn.io.family import Family
from gpuffn.io.shapes import Shapes
from gpuffn.models.base import Decoder
from gpuffn.models.config import SLIDING, DecoderConfig, decoder_config, layer_count, layer_types, read_heads
from gpuffn.models.decoder_gguf import DECODER, interleaved_heads
from gpuffn.models.experts import ExpertsConfig, SparseMLP
from gpuffn.models.rope import read_rope
from gpuffn.runtime.tensor import Tensor
from gpuffn.settings import Settings


def llama_config(
    settings: Settings, shapes: Shapes, window: bool = False, experts: ExpertsConfig | None = None
) -> DecoderConfig:
    """With `window`, a layer sees only the latest tokens, unless its type is full attention."""
    settings = settings.with_defaults(max_position_embeddings=2048)
    settings.require("mlp_bias", False)
    types = layer_types(settings, default=[SLIDING] * layer_count(settings))
    heads = [read_heads(settings, sliding=window and kind == SLIDING) for kind in types]
    rope = read_rope(settings, shapes, heads[0].size, interleaved=shapes.is_reordered)
    return decoder_config(settings, shapes, heads, rope, experts=experts)


class Attention(nn.Module):
    def __init__(self, config: DecoderConfig, heads: nn.Heads, rope: nn.RoPE | None) -> None:
        queries = heads.count * heads.size
        self.qkv_proj = nn.JoinedLinear(config.hidden_size, self.projections(heads), config.qkv_bias, label="qkv")
        self.o_proj = nn.Linear(queries, config.hidden_size, config.output_bias, label="attention_output")
        self.attention = self.make_attention(config, heads, rope)

    def projections(self, heads: nn.Heads) -> dict[str, int]:
        keys = heads.kv_count * heads.size
        return {"q_proj": heads.count * heads.size, "k_proj": keys, "v_proj": keys}

    def make_attention(self, config: DecoderConfig, heads: nn.Heads, rope: nn.RoPE | None) -> nn.PagedAttention:
        return nn.PagedAttention(heads, rope)

    def __call__(
        self, x: Tensor, batch: nn.Batch, *, norm: nn.RMSNorm, residual: Tensor | None = None, scale: float = 1.0
    ) -> Tensor:
        # RoPE turns Q and K, and K and V join those of the earlier tokens in the cache.
        attended = self.attention(self.qkv_proj(x, norm=norm), batch)
        return self.o_proj(attended, scale=scale, residual=residual)


class DecoderLayer(nn.Module):
    def __init__(self, config: DecoderConfig, self_attn: Attention, mlp: nn.FFN | SparseMLP) -> None:
        self.self_attn = self_attn
        self.mlp = mlp
        self.input_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.post_attention_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)

    def __call__(self, x: Tensor, batch: nn.Batch, *, scale: float = 1.0) -> Tensor:
        x = self.self_attn(x, batch, norm=self.input_layernorm, residual=x, scale=scale)
        return self.mlp(x, norm=self.post_attention_layernorm, residual=x, scale=scale)


class Llama(Decoder):
    """Llama's relatives change its `attention_class`, or the methods that make its parts."""

    attention_class = Attention

    def __init__(self, config: DecoderConfig) -> None:
        self.config = config
        self.max_positions = config.max_position_embeddings
        self.layers = self.make_layers()
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False, label="head")
        self.norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        if config.tie_word_embeddings:
            self.lm_head.weight = self.embed_tokens.weight

    def make_layers(self) -> list[nn.Module]:
        rope = self.config.rope.build()
        return [self.make_layer(index, rope) for index in range(self.config.num_hidden_layers)]

    def make_layer(self, index: int, rope: nn.RoPE | None) -> nn.Module:
        self_attn = self.attention_class(self.config, self.config.heads[index], rope)
        return DecoderLayer(self.config, self_attn, self.make_mlp(self.config.intermediate_sizes[index]))

    def make_mlp(self, width: int | None) -> nn.FFN | SparseMLP:
        config = self.config
        if width:
            return nn.FFN(config.hidden_size, width, config.hidden_act)
        assert config.experts
        return SparseMLP(config.experts, config.hidden_size, config.hidden_act)

    def __call__(self, batch: nn.Batch) -> Tensor:
        x = batch.with_images(self.embed_tokens(batch))
        for layer in self.layers:
            x = layer(x, batch)
        return x

    def logits(self, x: Tensor, output_buffer: Tensor | None = None) -> Tensor:
        softcap = self.config.final_logit_softcapping
        return self.lm_head(x, norm=self.norm, softcap=softcap, output_buffer=output_buffer)


GGUF = DECODER.extended("llama", orders=interleaved_heads)
FAMILIES = [Family("llama", llama_config, Llama, [GGUF])]
