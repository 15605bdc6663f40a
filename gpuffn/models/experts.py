"""What the families with experts share: their part of a config, and the block that stands in for an MLP."""

from dataclasses import dataclass
from typing import Any

from gpuffn import nn
from gpuffn.io.experts import stacked_experts
from gpuffn.io.shapes import Shapes
from gpuffn.io.tensors import Tensors
from gpuffn.runtime.tensor import Tensor
from gpuffn.settings import Settings


@dataclass(frozen=True)
class ExpertsConfig:
    count: int
    width: int
    chosen: int
    """The number that each token uses."""
    has_bias: bool
    has_router_bias: bool
    has_scales: bool
    renormalize: bool = True
    clamped_swiglu: tuple[float, float] | None = None

    def build(self, hidden_size: int, activation: str) -> nn.Experts:
        return nn.Experts(
            hidden_size,
            self.width,
            self.count,
            self.chosen,
            activation,
            renormalize=self.renormalize,
            clamped_swiglu=self.clamped_swiglu,
            bias=self.has_bias,
            router_bias=self.has_router_bias,
            scales=self.has_scales,
        )


def read_experts(shapes: Shapes, chosen: int, name: str = "mlp.experts", **options: Any) -> ExpertsConfig:
    """The sizes go by the tensors of the first layer that has experts under `name`."""
    routers = (each for each in shapes.tensors if each.endswith(f".{name}.router.weight"))
    prefix = next(routers, f"layers.0.{name}.router.weight").removesuffix("router.weight")
    count, width, _ = shapes.of(f"{prefix}gate_proj.weight", None, None, None)
    return ExpertsConfig(
        count,
        width,
        chosen,
        has_bias=shapes.has(f"{prefix}gate_proj.bias"),
        has_router_bias=shapes.has(f"{prefix}router.bias"),
        has_scales=shapes.has(f"{prefix}down_proj.scale"),
        **options,
    )


def convert_experts(tensors: Tensors, settings: Settings) -> Tensors:
    """The `convert` of a family whose experts have transformers' usual names."""
    return stacked_experts(tensors)


class SparseMLP(nn.Module):
    def __init__(self, config: ExpertsConfig, hidden_size: int, activation: str) -> None:
        self.experts = config.build(hidden_size, activation)

    def __call__(self, x: Tensor, *, norm: nn.RMSNorm, residual: Tensor, scale: float = 1.0) -> Tensor:
        return self.experts(x, norm=norm, residual=residual, scale=scale)
