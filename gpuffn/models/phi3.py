"""Phi-3: Llama with Q, K and V in one matrix, gate and up in another, and LongRoPE."""

from gpuffn import nn
from gpuffn.io.family import Family
from gpuffn.io.shapes import Shapes
from gpuffn.models.config import DecoderConfig, decoder_config, layer_count, read_heads
from gpuffn.models.decoder_gguf import DECODER, WINDOW
from gpuffn.models.llama import Attention, Llama
from gpuffn.models.rope import read_rope, rope_settings
from gpuffn.settings import Settings


def phi3_config(settings: Settings, shapes: Shapes) -> DecoderConfig:
    settings = settings.with_defaults(rms_norm_eps=1e-5, max_position_embeddings=4096)
    heads = read_heads(settings, sliding=settings.get("sliding_window") is not None)
    scaling = rope_settings(settings)
    if scaling.get("short_factor"):  # Its first configs call LongRoPE "su" or "yarn".
        scaling = scaling.updated({"rope_type": "longrope"})
    rope = read_rope(settings, shapes, heads.size, scaling)
    return decoder_config(settings, shapes, [heads] * layer_count(settings), rope)


class Phi3Attention(Attention):
    def projections(self, heads: nn.Heads) -> dict[str, int]:
        return {"qkv_proj": (heads.count + 2 * heads.kv_count) * heads.size}


class Phi3(Llama):
    attention_class = Phi3Attention

    def make_mlp(self, width: int | None) -> nn.FFN:
        assert width
        hidden = self.config.hidden_size
        gate_rows = nn.Rows("gate_up_proj", total=2 * width, first=0, count=width)
        up_rows = nn.Rows("gate_up_proj", total=2 * width, first=width, count=width)
        mlp = nn.FFN(hidden, width, self.config.hidden_act)
        mlp.gate_proj = nn.JoinedLinear(hidden, [gate_rows], bias=False, label="gate")
        mlp.up_proj = nn.JoinedLinear(hidden, [up_rows], bias=False, label="up")
        return mlp


_GGUF = DECODER.extended(
    "phi3",
    tensors={"blk.N.attn_qkv": "layers.N.self_attn.qkv_proj", "blk.N.ffn_up": "layers.N.mlp.gate_up_proj"},
    rules=[WINDOW],
)
FAMILIES = [Family("phi3", phi3_config, Phi3, [_GGUF])]
