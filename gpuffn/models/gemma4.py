"""Gemma 4, dense. To Gemma 3 it adds larger global heads, a norm on V, keys that double as values, late layers that
read earlier layers' caches, and a small embedding for each layer."""

from gpuffn.errors import FileError
from gpuffn.io.settings import Settings
from gpuffn.kernels.attention import Heads
from gpuffn.kernels.matmul import Epilogue
from gpuffn.models.gemma3 import DEFAULTS, SandwichBlock, read_ropes
from gpuffn.models.parts.attention import (
    Attention,
    every,
    head_norms,
    layer_count,
    layer_types,
    qkv_projection,
    read_heads,
)
from gpuffn.models.parts.decoder import Decoder
from gpuffn.models.parts.layers import Norms, Projection, Step, projection
from gpuffn.models.parts.loader import Loader
from gpuffn.runtime.tensor import Tensor
from gpuffn.runtime.weight import Strided

_ROPES = {"full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25}}


class Gemma4Block(SandwichBlock):
    def __init__(self, layer: Loader, config: Settings, norms: Norms, attention: Attention, input_size: int) -> None:
        super().__init__(layer, config, norms, attention)
        self.scale = float(layer.values("layer_scalar", 1)[0]) if layer.has("layer_scalar") else 1.0
        if input_size:
            gate = layer.matrix("per_layer_input_gate", input_size, norms.hidden_size)
            self._gate = Projection("layer_input", [gate], None, Epilogue(activation=self.activation))
            self._projection = projection(layer, "layer_input", {"per_layer_projection": norms.hidden_size}, input_size)
            self._after_input = norms(layer, "post_per_layer_input_norm")

    def with_input(self, step: Step, x: Tensor, own_input: Strided) -> Tensor:
        x = self(step, x)
        mixed = self._projection(step, self._gate(step, x, multiplier=own_input))
        return step.normalize(mixed, self._after_input, residual=x, scale=self.scale)


class Gemma4(Decoder):
    def __init__(
        self, root: Loader, config: Settings, norms: Norms, blocks: list[Gemma4Block], input_size: int
    ) -> None:
        super().__init__(root, config, norms, blocks, embedding_scale=norms.hidden_size**0.5)
        self._blocks, self._size, width = blocks, input_size, len(blocks) * input_size
        if input_size:
            self._inputs = root.matrix("embed_tokens_per_layer", self.vocabulary, width, is_table=True)
            weights = [root.matrix("per_layer_model_projection", width, norms.hidden_size)]
            self._projection = Projection("layer_input", weights, None, Epilogue(alpha=norms.hidden_size**-0.5))
            self._norm = norms(root, "per_layer_projection_norm", input_size)

    def __call__(self, step: Step) -> Tensor:
        x, size = self.embed(step), self._size
        if size:
            projected, own = self._projection(step, x), step.embed(self._inputs, size**0.5)
            both = step.normalize(projected.reshape(-1, size), self._norm, own.reshape(-1, size), 0.5**0.5)
            inputs = Strided.of(both.reshape(own.shape))
        for index, block in enumerate(self._blocks):
            x = (
                block.with_input(step, x, inputs.columns(index * size, (index + 1) * size))
                if size
                else block(step, x, block.scale)
            )
        return x


def _layer_heads(config: Settings, types: list[str]) -> list[Heads]:
    """Global layers' heads differ: new configs say so layer by layer, and old ones once."""
    if config.get("per_layer_config") is None:
        kv_heads = config.get("num_global_key_value_heads") if config.get("attention_k_eq_v") else None
        changes = {"head_dim": config.get("global_head_dim", 512)} | (
            {"num_key_value_heads": kv_heads} if kv_heads else {}
        )
        by_layer = {str(index): changes for index, kind in enumerate(types) if kind == "full_attention"}
    else:
        stated = config.section("per_layer_config")
        by_layer = {key.lstrip("0") or "0": dict(stated.section(key).values) for key in stated.values}
    for key in {key for changes in by_layer.values() for key in changes}:
        config.updated({"per_layer_config": key}).require("per_layer_config", "head_dim", "num_key_value_heads")
    layers = [config.updated(by_layer.get(str(index), {})) for index in range(len(types))]
    return [
        read_heads(layer, kind == "sliding_attention", scale=1.0) for layer, kind in zip(layers, types, strict=True)
    ]


def gemma4(root: Loader, config: Settings) -> Decoder:
    config = config.with_defaults(**DEFAULTS, num_hidden_layers=30, sliding_window=512, hidden_size_per_layer_input=256)
    config = config.updated({"rope_parameters": config.get("rope_parameters", _ROPES)})
    config.require("enable_moe_block", False)
    config.require("use_bidirectional_attention", "vision")
    norms, input_size = Norms(config), config.integer("hidden_size_per_layer_input", 0, 0)
    types = layer_types(config, every(6, layer_count(config)))
    types = types if root.is_gguf else [*types[:-1], "full_attention"]
    layer_heads = _layer_heads(config, types)
    ropes = read_ropes(root, config, {kind: heads.size for kind, heads in zip(types, layer_heads, strict=True)})
    first_sharing = len(types) - config.integer("num_kv_shared_layers", 0, 0)

    blocks, latest = [], dict[str, Attention]()
    for index, (kind, heads) in enumerate(zip(types, layer_heads, strict=True)):
        layer, attention = root[f"layers.{index}"], root[f"layers.{index}.self_attn"]
        shares = latest.get(kind) if index >= first_sharing else None
        kinds = "q" if shares else "qk" if config.get("attention_k_eq_v") and kind == "full_attention" else "qkv"
        if shares:
            attention.ignore("k_proj.weight", "v_proj.weight", "k_norm.weight")
        if (index >= first_sharing and not shares) or (kind in latest and latest[kind].heads != heads):
            raise FileError(
                f"{config.origin}: layer {index} has no earlier layer of its type, or other heads than that"
            )
        qkv = qkv_projection(attention, norms(layer, "input_layernorm"), heads, kinds)
        mixer = Attention(
            attention, heads, ropes[kind], qkv, head_norms(attention, norms, heads, not shares, True), shares=shares
        )
        latest[kind] = shares or mixer
        blocks.append(Gemma4Block(layer, config, norms, mixer, input_size))
    return Gemma4(root, config, norms, blocks, input_size)


def gemma4_unified(root: Loader, config: Settings) -> Decoder:
    """The 12B model, which has no embedding for each layer."""
    config = config.with_defaults(sliding_window=1024, max_position_embeddings=262144)
    return gemma4(root, config.updated({"hidden_size_per_layer_input": 0}))
