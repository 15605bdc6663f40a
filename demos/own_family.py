"""Teaches gpuffn a family that it does not have, GPT-NeoX, and runs a batch on the real Pythia.

`gpuffn serve EleutherAI/pythia-70m --family demos/own_family.py` serves it.
"""

from dataclasses import dataclass

import gpuffn as gf
from gpuffn import nn


@dataclass(frozen=True)
class Config:
    vocabulary: int
    hidden: int
    width: int
    layers: int
    heads: int
    positions: int
    rotary_share: float
    rope_base: float
    eps: float


def read_config(settings: gf.models.Settings, shapes: gf.models.Shapes) -> Config:
    # A checkpoint whose maths would differ from the modules below is refused.
    settings.require("use_parallel_residual", True)
    settings.require("hidden_act", "gelu")
    settings.require("tie_word_embeddings", False)
    settings.require("rope_scaling")
    rope = settings.section("rope_parameters")
    rope.require("rope_type", "default")
    return Config(
        vocabulary=shapes.of("embed_in.weight", None, None)[0],
        hidden=settings.integer("hidden_size"),
        width=settings.integer("intermediate_size"),
        layers=settings.integer("num_hidden_layers", maximum=1024),
        heads=settings.integer("num_attention_heads", maximum=1024),
        positions=settings.integer("max_position_embeddings"),
        rotary_share=rope.real("partial_rotary_factor", settings.real("rotary_pct", 0.25)),
        rope_base=rope.real("rope_theta", settings.real("rotary_emb_base", 10000)),
        eps=settings.real("layer_norm_eps", 1e-5),
    )


class Layer(nn.Module):
    def __init__(self, config: Config, rope: nn.RoPE) -> None:
        hidden = config.hidden
        size = hidden // config.heads
        # The checkpoint has Q, K and V head by head. Attention wants all of Q, then K, then V.
        firsts = [(3 * head + part) * size for part in range(3) for head in range(config.heads)]
        rows = [nn.Rows("attention.query_key_value", 3 * hidden, first, size) for first in firsts]
        self.input_layernorm = nn.LayerNorm(hidden, config.eps)
        self.qkv = nn.JoinedLinear(hidden, rows)
        self.attend = nn.PagedAttention(nn.Heads(config.heads, config.heads, size, scale=size**-0.5), rope)
        self.attention = {"dense": nn.Linear(hidden, hidden)}
        self.post_attention_layernorm = nn.LayerNorm(hidden, config.eps)
        self.mlp = {"dense_h_to_4h": nn.Linear(hidden, config.width), "dense_4h_to_h": nn.Linear(config.width, hidden)}

    def __call__(self, x: gf.Tensor, batch: nn.Batch) -> gf.Tensor:
        attended = self.attend(self.qkv(x, norm=self.input_layernorm), batch)
        widened = self.mlp["dense_h_to_4h"](x, norm=self.post_attention_layernorm, activation="gelu_erf")
        return self.mlp["dense_4h_to_h"](widened, residual=self.attention["dense"](attended, residual=x))


class NeoX(gf.models.Decoder):
    def __init__(self, config: Config) -> None:
        rope = nn.RoPE(int(config.hidden // config.heads * config.rotary_share), config.rope_base)
        self.max_positions = config.positions
        self.embed_in = nn.Embedding(config.vocabulary, config.hidden)
        self.layers = [Layer(config, rope) for _ in range(config.layers)]
        self.norm = nn.LayerNorm(config.hidden, config.eps)
        self.lm_head = nn.Linear(config.hidden, config.vocabulary, bias=False)

    def __call__(self, batch: nn.Batch) -> gf.Tensor:
        x = self.embed_in(batch)
        for layer in self.layers:
            x = layer(x, batch)
        return x


def convert(tensors: dict, settings: gf.models.Settings) -> dict:
    return gf.models.renamed(tensors, {r"^final_layer_norm": "norm", r"\.attention\.(masked_)?bias$": None})


gf.models.register(
    gf.models.Family("gpt_neox", read_config, NeoX, prefix="gpt_neox.", head="embed_out", convert=convert)
)

if __name__ == "__main__":
    prompts = ["The capital of France is", "Once upon a time, there was", "def add(a, b):"]
    completions = gf.load("EleutherAI/pythia-70m").generate_batch(prompts, max_tokens=8)
    for prompt, completion in zip(prompts, completions, strict=True):
        print(repr(prompt + completion.text))
