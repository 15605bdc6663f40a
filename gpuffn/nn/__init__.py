"""Modules and layers. Those that PyTorch has too have its constructors, parameter names and results."""

import importlib
import typing

from gpuffn.nn.batch import Batch
from gpuffn.nn.channel_norms import BatchNorm1d, BatchNorm2d, GroupNorm
from gpuffn.nn.convolution import AvgPool2d, Conv1d, Conv2d, MaxPool2d
from gpuffn.nn.dropout import Dropout
from gpuffn.nn.embedding import Embedding
from gpuffn.nn.linear import FFN, JoinedLinear, Linear, Rows
from gpuffn.nn.module import Module, Parameter
from gpuffn.nn.norms import LayerNorm, RMSNorm
from gpuffn.nn.placeholders import host_array
from gpuffn.nn.recurrent import GRU, LSTM, RNN
from gpuffn.nn.sequential import Sequential

# These are imported when they are first used, since a program on arrays needs none of their kernels.
_LANGUAGE_LAYERS = {
    "Heads": "kernels.kv_cache",
    "PagedAttention": "nn.attention",
    "Cache": "nn.cache",
    "DeltaRule": "nn.delta_rule",
    "Experts": "nn.experts",
    "PackedBatch": "nn.inputs",
    "PagedBatch": "nn.inputs",
    "LoRA": "nn.lora",
    "RoPE": "nn.rope",
}

__all__ = [
    "FFN",
    "GRU",
    "LSTM",
    "RNN",
    "AvgPool2d",
    "Batch",
    "BatchNorm1d",
    "BatchNorm2d",
    "Cache",
    "Conv1d",
    "Conv2d",
    "DeltaRule",
    "Dropout",
    "Embedding",
    "Experts",
    "GroupNorm",
    "Heads",
    "JoinedLinear",
    "LayerNorm",
    "Linear",
    "LoRA",
    "MaxPool2d",
    "Module",
    "PackedBatch",
    "PagedAttention",
    "PagedBatch",
    "Parameter",
    "RMSNorm",
    "RoPE",
    "Rows",
    "Sequential",
    "host_array",
]

if typing.TYPE_CHECKING:
    from gpuffn.kernels.kv_cache import Heads
    from gpuffn.nn.attention import PagedAttention
    from gpuffn.nn.cache import Cache
    from gpuffn.nn.delta_rule import DeltaRule
    from gpuffn.nn.experts import Experts
    from gpuffn.nn.inputs import PackedBatch, PagedBatch
    from gpuffn.nn.lora import LoRA
    from gpuffn.nn.rope import RoPE
else:

    def __getattr__(name: str) -> object:
        if name not in _LANGUAGE_LAYERS:
            raise AttributeError(f"module 'gpuffn.nn' has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(f"gpuffn.{_LANGUAGE_LAYERS[name]}"), name)
        return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *_LANGUAGE_LAYERS})
