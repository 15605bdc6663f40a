"""Modules and layers, with PyTorch's constructors, parameter names and results."""

from gpuffn.nn.channel_norms import BatchNorm1d, BatchNorm2d, GroupNorm
from gpuffn.nn.convolution import AvgPool2d, Conv1d, Conv2d, MaxPool2d
from gpuffn.nn.layers import FFN, Dropout, Embedding, LayerNorm, Linear, RMSNorm, Sequential
from gpuffn.nn.module import Module, Parameter
from gpuffn.nn.recurrent import GRU, LSTM, RNN

__all__ = [
    "FFN",
    "GRU",
    "LSTM",
    "RNN",
    "AvgPool2d",
    "BatchNorm1d",
    "BatchNorm2d",
    "Conv1d",
    "Conv2d",
    "Dropout",
    "Embedding",
    "GroupNorm",
    "LayerNorm",
    "Linear",
    "MaxPool2d",
    "Module",
    "Parameter",
    "RMSNorm",
    "Sequential",
]
