"""A mixture of experts in place of the FFN: a router picks a few of many small FFNs for each token."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from gpuffn import checks
from gpuffn.checks import Array
from gpuffn.errors import ArgumentError
from gpuffn.kernels.experts import MAX_EXPERTS
from gpuffn.kernels.ffn import ACTIVATIONS
from gpuffn.kernels.operands import Operand
from gpuffn.nn.layer import FeedForward, Initializer
from gpuffn.nn.linear import Linear
from gpuffn.nn.module import own_copy
from gpuffn.nn.norms import Norm, folded
from gpuffn.nn.placeholders import Kind, Placeholder, Source, constant, is_sizing, stored_as
from gpuffn.ops.experts import ExpertWeights, mixture_of_experts
from gpuffn.ops.stacks import stacks_of
from gpuffn.runtime.device import Device
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import Tensor


class Experts(FeedForward):
    """Each token goes through `chosen` of `num_experts` gated FFNs, whose results are weighted by the router's softmax.

    The softmax is over the chosen experts, or without `renormalize` over all of them. `clamped_swiglu` is the alpha and
    the limit of an activation that replaces `activation`. With `scales`, each expert's result has a factor of its own.

    `gate_proj`, `up_proj` and `down_proj` are packed, as [experts, out, in]. Gradients pass through them to the input
    and to the router, but they are not trained.
    """

    keeps_floats = True

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        num_experts: int,
        chosen: int,
        activation: str = "silu",
        *,
        renormalize: bool = True,
        clamped_swiglu: tuple[float, float] | None = None,
        bias: bool = False,
        router_bias: bool = False,
        scales: bool = False,
        key: ArrayLike | None = None,
        device: Device | None = None,
    ) -> None:
        hidden = checks.integer("hidden_size", hidden_size)
        width = checks.integer("intermediate_size", intermediate_size)
        count = checks.integer("the number of experts", num_experts, 1, MAX_EXPERTS)
        self.chosen = checks.integer("chosen", chosen)
        if chosen > count:
            raise ArgumentError(f"{chosen} experts cannot be chosen from {count}")
        self.activation = checks.choice("activation", activation, ACTIVATIONS)
        self.renormalize = renormalize
        self.clamped_swiglu = clamped_swiglu
        super().__init__(device)
        initial = Initializer(key, self.device)
        self.router = Linear(hidden, count, router_bias, label="router", exact=True, key=initial, device=self.device)
        self.gate_proj = self._stack("gate_proj", (count, width, hidden), initial)
        self.up_proj = self._stack("up_proj", (count, width, hidden), initial)
        self.down_proj = self._stack("down_proj", (count, hidden, width), initial)
        self.gate_up_bias: Tensor | None = None
        self.down_bias: Tensor | None = None
        self.scales: Tensor | None = None
        if bias:
            sources = [Source("gate_proj.bias", (count, width)), Source("up_proj.bias", (count, width))]
            self._add_frozen(
                "gate_up_bias", constant(0.0, count, width, 2), sources, functools.partial(np.stack, axis=-1)
            )
            self._add_frozen("down_bias", constant(0.0, count, hidden), [Source("down_proj.bias", (count, hidden))])
        if scales:
            self._add_frozen("scales", constant(1.0, count), [Source("down_proj.scale", (count,))])

    def _add_frozen(
        self, name: str, values: Array, sources: list[Source], combine: Callable[..., Array] = np.concatenate
    ) -> None:
        """It is a buffer, since nothing of the experts is trained."""
        if is_sizing():
            setattr(self, name, Placeholder(values.shape, sources=sources, combine=combine))
        else:
            delattr(self, name)
            self.register_buffer(name, own_copy(values, "f32", self.device))

    def _stack(self, name: str, shape: tuple[int, int, int], initial: Initializer) -> Any:
        values = initial.uniform(shape, shape[-1])
        if is_sizing():
            return stored_as(values, kind=Kind.EXPERTS, sources=[Source(f"{name}.weight", shape)])
        return stacks_of([values.numpy()], "f32", self.device)[0]

    def __call__(
        self,
        input: Operand,
        *,
        norm: Norm | None = None,
        router_logits: Operand | None = None,
        shared: tuple[Tensor, Tensor] | None = None,
        scale: float = 1.0,
        residual: Operand | None = None,
        recorder: CommandRecorder | None = None,
    ) -> Tensor:
        """experts(norm(input)) · scale + residual, for an input of [tokens, hidden size].

        `router_logits` replace those of `router`. `shared` is the result of one more expert that every token uses, and
        its weight as [tokens, 1].
        """
        weights = ExpertWeights(
            self.gate_proj, self.up_proj, self.down_proj, self.gate_up_bias, self.down_bias, self.scales
        )

        def forward(x: Tensor) -> Tensor:
            x, rms_norm = folded(x, norm)
            return mixture_of_experts(
                x,
                self.router(x, norm=rms_norm) if router_logits is None else router_logits,
                weights,
                chosen=self.chosen,
                renormalize=self.renormalize,
                norm=rms_norm,
                activation=self.activation,
                clamped_swiglu=self.clamped_swiglu,
                shared=shared,
                scale=scale,
                residual=residual,
                precision=self.precision,
            )

        return self._apply(input, recorder, forward)
