"""SigLIP, the vision transformer within the towers of SmolVLM and Gemma 3. It takes squares of one size."""

import re
from dataclasses import dataclass
from typing import Any

from gpuffn import nn
from gpuffn.io.shapes import Shapes
from gpuffn.io.tensors import Tensors, renamed
from gpuffn.io.vision import as_matrix
from gpuffn.models.config import GELUS, layer_count, plain_heads
from gpuffn.models.vision import MAX_SIDE, full_attention, squares
from gpuffn.runtime.tensor import Tensor
from gpuffn.settings import Settings

_NAMES = {
    r"^(model\.)?(vision_tower\.(vision_model\.)?|vision_model\.)": "siglip.",
    r"^siglip\.head\.": None,
    r"^siglip\.(embeddings|encoder)\.": "siglip.",
    r"^(siglip\.layers\.[0-9]+)\.(self_attn|mlp)\.": r"\1.",
}
_MMPROJ_NAMES = {
    r"^v\.patch_embd": "siglip.patch_embedding",
    r"^v\.position_embd": "siglip.position_embedding",
    r"^v\.post_ln": "siglip.post_layernorm",
    r"^v\.blk\.": "siglip.layers.",
    r"\.attn_(q|k|v|out)\.": r".\1_proj.",
    r"\.ln([12])\.": r".layer_norm\1.",
}


@dataclass(frozen=True, kw_only=True)
class SiglipConfig:
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    image_size: int
    patch_size: int
    hidden_act: str
    layer_norm_eps: float

    @property
    def side(self) -> int:
        """The number of patches along a side."""
        return self.image_size // self.patch_size


def siglip_config(settings: Settings, shapes: Shapes) -> SiglipConfig:
    settings = settings.with_defaults(num_hidden_layers=12)
    settings.require("hidden_act", *GELUS)
    width, hidden = shapes.of("siglip.layers.0.fc1.weight", None, None)
    image_size = settings.integer("image_size", 224, maximum=MAX_SIDE)
    return SiglipConfig(
        hidden_size=hidden,
        intermediate_size=width,
        num_hidden_layers=layer_count(settings),
        num_attention_heads=settings.integer("num_attention_heads"),
        image_size=image_size,
        patch_size=settings.integer("patch_size", maximum=image_size),
        hidden_act=GELUS[settings.get("hidden_act", "gelu_pytorch_tanh")],
        layer_norm_eps=settings.real("layer_norm_eps", 1e-6),
    )


class SiglipLayer(nn.Module):
    def __init__(self, config: SiglipConfig) -> None:
        hidden = config.hidden_size
        self.head_size = plain_heads(hidden, config.num_attention_heads).size
        self.activation = config.hidden_act
        self.layer_norm1 = nn.LayerNorm(hidden, config.layer_norm_eps)
        self.qkv = nn.JoinedLinear(hidden, dict.fromkeys(("q_proj", "k_proj", "v_proj"), hidden), label="vision_qkv")
        self.out_proj = nn.Linear(hidden, hidden, label="vision_attention_output")
        self.layer_norm2 = nn.LayerNorm(hidden, config.layer_norm_eps)
        self.fc1 = nn.Linear(hidden, config.intermediate_size, label="vision_ffn_up")
        self.fc2 = nn.Linear(config.intermediate_size, hidden, label="vision_ffn_down")

    def __call__(self, x: Tensor) -> Tensor:
        qkv = self.qkv(x, norm=self.layer_norm1).reshape(len(x), 3, -1, self.head_size)
        x = self.out_proj(full_attention(qkv[:, 0], qkv[:, 1], qkv[:, 2]), residual=x)
        return self.fc2(self.fc1(x, norm=self.layer_norm2, activation=self.activation), residual=x)


class Siglip(nn.Module):
    def __init__(self, config: SiglipConfig) -> None:
        hidden = config.hidden_size
        self.config = config
        self.patch_embedding = nn.Linear(3 * config.patch_size**2, hidden, label="vision_patches")
        self.position_embedding = nn.Embedding(config.side**2, hidden)
        self.layers = [SiglipLayer(config) for _ in range(config.num_hidden_layers)]
        self.post_layernorm = nn.LayerNorm(hidden, config.layer_norm_eps)

    def __call__(self, pixels: Tensor) -> Tensor:
        """From [height, width, 3] to [rows of patches, columns of patches, hidden size]."""
        side = self.config.side
        patches = squares(pixels, self.config.patch_size).transpose(0, 1, 4, 2, 3).reshape(side**2, -1)
        x = self.patch_embedding(patches, residual=self.position_embedding(list(range(side**2))))
        for layer in self.layers:
            x = layer(x)
        return self.post_layernorm(x).reshape(side, side, -1)


def siglip_from_safetensors(tensors: Tensors) -> Tensors:
    return as_matrix(renamed(tensors, _NAMES), "siglip.patch_embedding.weight")


def siglip_from_mmproj(keys: Settings, tensors: Tensors) -> tuple[dict[str, Any], Tensors]:
    """Return the `vision_config`, and the tensors with SigLIP's renamed."""
    keys.require("use_gelu", True)
    settings = {
        "num_hidden_layers": keys.integer("block_count"),
        "num_attention_heads": keys.integer("attention.head_count"),
        "image_size": keys.integer("image_size"),
        "patch_size": keys.integer("patch_size"),
        "layer_norm_eps": keys.real("attention.layer_norm_epsilon"),
    }
    # Older files have the names of the MLP's two products the wrong way round.
    down = tensors.get("v.blk.0.ffn_down.weight")
    is_swapped = down is not None and down.shape[0] != keys.integer("embedding_length")
    first, second = (".ffn_down.", ".ffn_up.") if is_swapped else (".ffn_up.", ".ffn_down.")
    names = _MMPROJ_NAMES | {re.escape(first): ".fc1.", re.escape(second): ".fc2."}
    return settings, as_matrix(renamed(tensors, names), "siglip.patch_embedding.weight")
