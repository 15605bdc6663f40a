"""Modules and layers, with PyTorch's constructors, parameter names and results."""

from gpuffn.nn.layers import FFN, Dropout, Embedding, LayerNorm, Linear, RMSNorm, Sequential
from gpuffn.nn.module import Module, Parameter
from gpuffn.nn.recurrent import GRU, LSTM, RNN

__all__ = [
    "FFN",
    "GRU",
    "LSTM",
    "RNN",
    "Dropout",
    "Embedding",
    "LayerNorm",
    "Linear",
    "Module",
    "Parameter",
    "RMSNorm",
    "Sequential",
]
