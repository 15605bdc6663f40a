"""Modules and layers. Those that PyTorch has too have its constructors, parameter names and results."""

from gpuffn.kernels.kv_cache import Heads
from gpuffn.nn.attention import PagedAttention
from gpuffn.nn.cache import Cache
from gpuffn.nn.channel_norms import BatchNorm1d, BatchNorm2d, GroupNorm
from gpuffn.nn.convolution import AvgPool2d, Conv1d, Conv2d, MaxPool2d
from gpuffn.nn.delta_rule import DeltaRule
from gpuffn.nn.dropout import Dropout
from gpuffn.nn.embedding import Embedding
from gpuffn.nn.experts import Experts
from gpuffn.nn.inputs import Batch, PackedBatch, PagedBatch
from gpuffn.nn.linear import FFN, JoinedLinear, Linear, Rows
from gpuffn.nn.lora import LoRA
from gpuffn.nn.module import Module, Parameter
from gpuffn.nn.norms import LayerNorm, RMSNorm
from gpuffn.nn.placeholders import host_array
from gpuffn.nn.recurrent import GRU, LSTM, RNN
from gpuffn.nn.rope import RoPE
from gpuffn.nn.sequential import Sequential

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
