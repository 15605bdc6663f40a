"""Layers with PyTorch's constructors, parameter names and results, and explicit backward passes."""

from gpuffn.nn.layers import FFN, Linear, RMSNorm
from gpuffn.nn.module import Module
from gpuffn.nn.recurrent import GRU, LSTM, RNN

__all__ = ["FFN", "GRU", "LSTM", "RNN", "Linear", "Module", "RMSNorm"]
