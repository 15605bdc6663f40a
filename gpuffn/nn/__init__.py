"""Modules, with PyTorch's constructors, parameter names and results."""

from gpuffn.nn.module import Module, Parameter

__all__ = ["Module", "Parameter"]
