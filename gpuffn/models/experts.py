"""A mixture of experts in place of the MLP: a router picks a few of many small MLPs for each token."""

import numpy as np

from gpuffn.errors import FileError, UnsupportedError
from gpuffn.io.loader import Loader
from gpuffn.kernels.experts import MAX_EXPERTS
from gpuffn.models.config import DecoderConfig
from gpuffn.models.layers import Linear, RMSNorm
from gpuffn.models.llama import MLP
from gpuffn.nn.module import Module, Parameter
from gpuffn.ops.experts import ExpertWeights, mixture_of_experts
from gpuffn.runtime.tensor import Tensor


class Experts(Module):
    """io/experts.py gives every checkpoint's experts the names and shapes that this reads."""

    def __init__(self, config: DecoderConfig, weights: Loader) -> None:
        assert config.experts
        weights, hidden, self.config = weights["experts"], config.hidden_size, config.experts
        self.router = Linear.load(weights, {"router": None}, hidden, label="router", exact=True)
        count, width = self.router.out_features, weights.stored("gate_proj.weight", None, None, hidden).shape[1]
        if count > MAX_EXPERTS:
            raise UnsupportedError(f"{config.origin}: {count:,} experts are over the limit of {MAX_EXPERTS:,}")
        if self.config.chosen > count:
            raise FileError(f"{config.origin}: {self.config.chosen} experts cannot be chosen from {count}")
        self.stacks = weights.stacks(["gate_proj", "up_proj"], (count, width, hidden))
        self.stacks += weights.stacks(["down_proj"], (count, hidden, width))
        self.dtypes = tuple(each.dtype for each in self.stacks)
        self.precision, self.widest = weights.precision, self.config.chosen * max(width, hidden)
        self.gate_up_bias = self.down_bias = self.scales = None
        if weights.has("gate_proj.bias"):
            both = [weights.values(f"{name}_proj.bias", count, width) for name in ("gate", "up")]
            self.gate_up_bias = Parameter(np.stack(both, -1), device=weights.device)
            self.down_bias = Parameter(weights.values("down_proj.bias", count, hidden), device=weights.device)
        if weights.has("down_proj.scale"):
            self.scales = Parameter(weights.values("down_proj.scale", count), device=weights.device)
        self.activation = config.hidden_act

    def __call__(
        self,
        x: Tensor,
        *,
        norm: RMSNorm,
        residual: Tensor | None = None,
        scale: float = 1.0,
        router_norm: RMSNorm | None = None,
        shared: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        """`shared` is the output of an expert that every token uses, and its weight for each token."""
        gate, up, down = self.stacks
        return mixture_of_experts(
            x,
            self.router(x, norm=router_norm or norm),
            ExpertWeights(gate, up, down, self.gate_up_bias, self.down_bias, self.scales),
            chosen=self.config.chosen,
            renormalize=self.config.renormalize,
            norm=norm,
            activation=self.activation,
            clamped_swiglu=self.config.clamped_swiglu,
            shared=shared,
            scale=scale,
            residual=residual,
            precision=self.precision,
        )


def mlp_or_experts(config: DecoderConfig, weights: Loader) -> MLP | Experts:
    """Some models have a few dense layers among the others."""
    return Experts(config, weights) if config.experts and not weights.has("gate_proj.weight") else MLP(config, weights)
