"""How llama.cpp names a family's settings and tensors. One table serves both reading and writing."""

import functools
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from gpuffn.checks import Array
from gpuffn.io.tensors import Tensors
from gpuffn.settings import Settings

MAX_LAYERS = 1024
Keys = dict[str, Any]
Orders = Callable[[str, tuple[int, ...], Any], tuple[Array | None, Array | None]]
"""From a tensor's name, its shape and the config, to which of transformers' rows and columns is at each place."""
TensorOrders = Callable[[str, tuple[int, ...]], tuple[Array | None, Array | None]]
"""The same, for one config."""

# These keys change the maths. Unless a table translates one, it may have only the values that change nothing.
NEUTRAL_KEYS: dict[str, tuple[object, ...]] = {
    "expert_gating_func": (0, 1),
    "expert_weights_scale": (0, 1),
    "expert_group_count": (0, 1),
    "attention.max_alibi_bias": (0,),
    "attention.clamp_kqv": (0,),
    "attention.scale": (),
    "attn_logit_softcapping": (0,),
    "logit_scale": (0, 1),
    "embedding_scale": (0, 1),
    "residual_scale": (0, 1),
    "rope.scaling.type": ("none",),
    "rope.scaling.factor": (0, 1),
    "rope.scale_linear": (0, 1),
    "rope.scaling.alpha": (0,),
    "rope.scaling.yarn_ext_factor": (1, -1),
    "ssm.v_head_reordered": (True,),
}
_LONGEST_NAME = 256
_LAYER_NUMBER = re.compile(r"(?<=\.)[0-9]{1,4}(?=\.)")


class Rule(NamedTuple):
    """The two directions of a translation that is more than a change of name."""

    read: Callable[[Settings, Collection[str], Mapping[str, Any]], Keys] | None = None
    """From the file's keys, its tensors' names and the settings so far, to more settings."""
    write: Callable[[Any], Keys] | None = None
    """From the config to keys. A NumPy array among them is written as a tensor."""


def _translated(name: str, table: Mapping[str, str]) -> str | None:
    """A table has a tensor's whole name or its start, with N for a layer's number."""
    if len(name) > _LONGEST_NAME:
        return None
    number = _LAYER_NUMBER.search(name)
    general = _LAYER_NUMBER.sub("N", name, count=1)
    for candidate in (name, general):
        stem = candidate
        while stem and stem not in table:
            stem = stem.rpartition(".")[0]
        if stem:
            own = table[stem].replace(".N.", f".{number[0]}.") if number else table[stem]
            return own + candidate.removeprefix(stem)
    return None


@dataclass(frozen=True)
class GGUFTable:
    """llama.cpp's names for the settings and the tensors of one of its architectures."""

    architecture: str
    keys: Mapping[str, str]
    """From a key, without the architecture's prefix, to the setting that it is read as and the field of the config
    that it is written from."""
    tensors: Mapping[str, str]
    """From a tensor's name in the file to its name in the model, such as "blk.N.attn_q" to "layers.N.q_proj". Of two
    names for one tensor, the later is written."""
    rules: Sequence[Rule] = ()
    ruled_keys: Collection[str] = ()
    """Keys that would change the maths, and that its rules translate."""
    orders: Orders | None = None
    """For tensors whose rows or columns llama.cpp's converter reorders. They stay so, and the model reads them so."""
    causal: bool = True
    convert: Callable[[Tensors], Tensors] | None = None
    """It changes tensors that some files hold in another form than the one that is written."""
    repair: Callable[[Settings, Collection[str]], Keys] | None = None
    """From a file's metadata and its tensors' names, to the right values of keys that converters get wrong."""
    is_multimodal: Callable[[Settings], bool] | None = None
    """Whether a file's metadata is that of a multimodal model's text part, which llama.cpp's converter does not say."""
    claims: Callable[[Settings], bool] | None = field(default=None, repr=False)
    """Where families share an architecture: whether a file with these keys is this family's."""
    suits: Callable[[Any], bool] | None = field(default=None, repr=False)
    """Where a family has several tables: whether this config is written by this one."""

    def extended(
        self,
        architecture: str,
        *,
        keys: Mapping[str, str] | None = None,
        tensors: Mapping[str, str] | None = None,
        rules: Sequence[Rule] = (),
        **changes: Any,
    ) -> Self:
        """The table of a related architecture, with more keys, tensors and rules."""
        added = tensors or {}
        kept = {theirs: ours for theirs, ours in self.tensors.items() if theirs not in added}
        return replace(
            self,
            architecture=architecture,
            keys={**self.keys, **(keys or {})},
            tensors={**kept, **added},
            rules=(*self.rules, *rules),
            **changes,
        )

    def model_name(self, name: str) -> str:
        """The name in the model of one of the file's tensors. A name that the table lacks stays as it is."""
        return _translated(name, self.tensors) or name

    @functools.cached_property
    def _file_names(self) -> dict[str, str]:
        return {ours: theirs for theirs, ours in self.tensors.items()}

    def file_name(self, name: str) -> str | None:
        """The name in a file of one of the model's tensors."""
        return _translated(name, self._file_names)

    def orders_for(self, config: Any) -> TensorOrders | None:
        """Its `orders`, for one config."""
        orders = self.orders
        return orders and (lambda name, shape: orders(name, shape, config))

    def read_settings(self, own: Settings, tensors: Collection[str]) -> Settings:
        """Translate a file's keys, which are without their architecture's prefix."""
        for key, neutral in NEUTRAL_KEYS.items():
            if key not in self.keys and key not in self.ruled_keys:
                own.require(key, *neutral)
        own.require("attention.causal", self.causal)
        own = own.updated({"block_count": decoding_blocks(own)})
        values = {setting: own.values[key] for key, setting in self.keys.items() if key in own.values}
        values["tie_word_embeddings"] = "output.weight" not in tensors
        for rule in self.rules:
            if rule.read:
                values |= rule.read(own, tensors, values)
        return Settings(own.origin, values)

    def write_settings(self, config: Any) -> Keys:
        """The keys and the extra tensors that stand for a config."""
        keys = {key: getattr(config, setting) for key, setting in self.keys.items()}
        for rule in self.rules:
            if rule.write:
                keys |= rule.write(config)
        return {key: value for key, value in keys.items() if value is not None}


def decoding_blocks(own: Settings) -> int:
    """A file's last blocks may be for predicting further tokens, which plain decoding does not use."""
    blocks = own.integer("block_count", None, 1, MAX_LAYERS)
    return blocks - own.integer("nextn_predict_layers", 0, 0, blocks - 1)


def own_keys(metadata: Settings) -> Settings:
    """The keys of a file's architecture, without their prefix."""
    prefix = f"{metadata.text('general.architecture')}."
    values = {key.removeprefix(prefix): value for key, value in metadata.values.items() if key.startswith(prefix)}
    return Settings(metadata.origin, values)
