"""Optimizers, with PyTorch's results and state dicts, and gradient clipping."""

from gpuffn.optim.adamw import AdamW
from gpuffn.optim.clipping import clip_grad_norm
from gpuffn.optim.rprop import Rprop
from gpuffn.optim.sgd import SGD

__all__ = ["SGD", "AdamW", "Rprop", "clip_grad_norm"]
