"""Phi-3: Llama with Q, K and V in one matrix, gate and up in another, and LongRoPE."""

from gpuffn.io.loader import Loader
from gpuffn.kernels.kv_cache import Heads
from gpuffn.models.attention import DotProductAttention
from gpuffn.models.config import DecoderConfig, common_fields, layer_count, read_heads
from gpuffn.models.layers import Linear
from gpuffn.models.llama import MLP, Attention, Llama, LlamaConfig
from gpuffn.models.rope import Rope, read_rope, rope_settings
from gpuffn.settings import Settings


def phi3_config(settings: Settings) -> LlamaConfig:
    settings = settings.with_defaults(rms_norm_eps=1e-5, max_position_embeddings=4096)
    heads, scaling = read_heads(settings, sliding=settings.get("sliding_window") is not None), rope_settings(settings)
    if scaling.get("short_factor"):  # its first configs call LongRoPE "su" or "yarn"
        scaling = scaling.updated({"rope_type": "longrope"})
    rope = read_rope(settings, heads.size, scaling)
    return LlamaConfig(**common_fields(settings), heads=(heads,) * layer_count(settings), rope=rope)


class Phi3Attention(Attention):
    def __init__(self, config: DecoderConfig, weights: Loader, heads: Heads, rope: Rope) -> None:
        hidden, q, kv = config.hidden_size, heads.count * heads.size, heads.kv_count * heads.size
        self.qkv_proj = Linear.load(weights, {"qkv_proj": q + 2 * kv}, hidden, label="qkv")
        self.attention = DotProductAttention(heads, rope)
        self.o_proj = Linear.load(weights, {"o_proj": hidden}, q, label="attention_output")


class Phi3MLP(MLP):
    def __init__(self, config: DecoderConfig, weights: Loader) -> None:
        hidden, self.activation = config.hidden_size, config.hidden_act
        gate_up = weights.stored("gate_up_proj.weight", None, hidden)
        width = gate_up.shape[0] // 2
        self.gate_proj = Linear(weights.matrices([gate_up.rows(0, width)]), "gate", weights.precision)
        self.up_proj = Linear(weights.matrices([gate_up.rows(width, width)]), "up", weights.precision)
        self.down_proj = Linear.load(weights, {"down_proj": hidden}, width, label="ffn_down")


class Phi3(Llama):
    attention_class, mlp_class = Phi3Attention, Phi3MLP
