"""The config that Llama and its relatives share, and the readers of its parts."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from gpuffn import nn
from gpuffn.errors import ArgumentError, FileError
from gpuffn.io.gguf_table import MAX_LAYERS
from gpuffn.io.shapes import Shapes
from gpuffn.models.experts import ExpertsConfig
from gpuffn.models.rope import RopeConfig
from gpuffn.settings import Settings

FULL = "full_attention"
SLIDING = "sliding_attention"
GELUS = {"gelu": "gelu_erf", "gelu_new": "gelu", "gelu_pytorch_tanh": "gelu"}
"""From transformers' names to those of `gf.linear`."""
_ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu", "gelu_new": "gelu"}


@dataclass(frozen=True, kw_only=True)
class DecoderConfig:
    """A GGUF of the model must give the same config, but for the fields that are not compared."""

    vocab_size: int
    hidden_size: int
    hidden_act: str
    rms_norm_eps: float
    max_position_embeddings: int = field(compare=False)
    tie_word_embeddings: bool = field(compare=False)
    final_logit_softcapping: float | None
    heads: tuple[nn.Heads, ...]
    """Each layer's heads of attention, with its window."""
    rope: RopeConfig
    qkv_bias: bool
    output_bias: bool
    intermediate_sizes: tuple[int | None, ...]
    """The width of each layer's MLP. It is None where the layer has only experts."""
    experts: ExpertsConfig | None

    @property
    def num_hidden_layers(self) -> int:
        return len(self.heads)

    @property
    def intermediate_size(self) -> int:
        """The width of the first MLP, or else that of an expert."""
        widths = [*self.intermediate_sizes, self.experts and self.experts.width]
        return next(width for width in widths if width)

    @property
    def full_heads(self) -> nn.Heads:
        """The heads of the layers that have no window, if there are such."""
        return next((heads for heads in self.heads if not heads.window), self.heads[0])

    @property
    def window(self) -> int | None:
        return next((heads.window for heads in self.heads if heads.window), None)


def decoder_config(
    settings: Settings,
    shapes: Shapes,
    heads: Sequence[nn.Heads],
    rope: RopeConfig,
    *,
    hidden_act: str | None = None,
    experts: ExpertsConfig | None = None,
) -> DecoderConfig:
    """Read the rest of a config. The sizes of the vocabulary and of the MLPs, and the biases, go by the tensors."""
    hidden = settings.integer("hidden_size")

    def width(index: int) -> int | None:
        name = f"layers.{index}.mlp.down_proj.weight"
        return None if experts and not shapes.has(name) else shapes.of(name, hidden, None)[1]

    def has_bias(*projections: str) -> bool:
        return any(shapes.has(f"layers.0.self_attn.{name}.bias") for name in projections)

    return DecoderConfig(
        hidden_size=hidden,
        hidden_act=hidden_act or read_activation(settings, "hidden_act", "silu"),
        rms_norm_eps=settings.real("rms_norm_eps", 1e-6, zero=True),
        max_position_embeddings=settings.integer("max_position_embeddings"),
        tie_word_embeddings=bool(settings.get("tie_word_embeddings")),
        final_logit_softcapping=settings.real("final_logit_softcapping", 0, zero=True) or None,
        heads=tuple(heads),
        rope=rope,
        vocab_size=shapes.of("embed_tokens.weight", None, hidden)[0],
        qkv_bias=has_bias("q_proj", "k_proj", "v_proj", "qkv_proj"),
        output_bias=has_bias("o_proj"),
        intermediate_sizes=tuple(width(index) for index in range(len(heads))),
        experts=experts,
    )


def read_activation(settings: Settings, key: str, default: str) -> str:
    settings.require(key, *_ACTIVATIONS)
    return _ACTIVATIONS[settings.get(key, default)]


def read_heads(settings: Settings, sliding: bool = False, scale: float | None = None) -> nn.Heads:
    count = settings.integer("num_attention_heads")
    kv_count = settings.integer("num_key_value_heads", count)
    size = settings.integer("head_dim", settings.integer("hidden_size") // count, 4, nn.Heads.MAX_SIZE)
    if count % kv_count or size % 2:
        raise FileError(
            f"{settings.origin}: the key and value heads must divide the heads, and a head's size be even, "
            f"got {kv_count}, {count} and {size}"
        )
    window = settings.integer("sliding_window") if sliding else None
    return nn.Heads(count, kv_count, size, scale or size**-0.5, window)


def plain_heads(hidden_size: int, count: int, causal: bool = True) -> nn.Heads:
    """Heads that divide the hidden size between them, and that each have keys and values of their own."""
    size, rest = divmod(hidden_size, count)
    if rest or size > nn.Heads.MAX_SIZE:
        raise ArgumentError(f"{count} heads of at most {nn.Heads.MAX_SIZE} cannot make up {hidden_size}")
    return nn.Heads(count, count, size, size**-0.5, causal=causal)


def layer_count(settings: Settings) -> int:
    return settings.integer("num_hidden_layers", maximum=MAX_LAYERS)


def layer_types(settings: Settings, default: Sequence[str], other: str = SLIDING) -> tuple[str, ...]:
    """Each layer's type, which is `FULL` or `other`."""
    if settings.get("layer_types") is None:
        return tuple(default)
    types = settings.items("layer_types", str, layer_count(settings))
    for kind in types:
        settings.updated({"layer_types": kind}).require("layer_types", FULL, other)
    return tuple(types)


def full_every(period: int, layers: int, other: str = SLIDING) -> list[str]:
    """The types of layers of which every `period`th has full attention."""
    return [other if (index + 1) % period else FULL for index in range(layers)]
