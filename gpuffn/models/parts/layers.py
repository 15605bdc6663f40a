"""Norms, projections, the gated MLP and the usual block."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from gpuffn.checks import Array
from gpuffn.io.checkpoint import StoredTensor
from gpuffn.io.settings import Settings
from gpuffn.kernels.embedding import record_embedding
from gpuffn.kernels.matmul import Epilogue, Norm, problem_of, record_matmul
from gpuffn.kernels.positions import Positions
from gpuffn.kernels.rmsnorm import record_rmsnorm
from gpuffn.models.parts.loader import Loader, Stateful
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import Tensor
from gpuffn.runtime.weight import WeightBuffer
from gpuffn.verify.proof import proven
from gpuffn.verify.uses import EmbeddingUse, MatmulUse, NormUse, Use

_ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu", "gelu_new": "gelu"}


@dataclass(frozen=True)
class Step:
    """One pass over some tokens."""

    recorder: CommandRecorder
    positions: Positions
    ids: Tensor
    ids_by_slot: bool
    states: Mapping[Stateful, Any]
    precision: str

    def proven(self, use: Use) -> AbstractContextManager[None]:
        return proven(self.recorder.device, use)

    def embed(self, table: WeightBuffer, scale: float = 1.0) -> Tensor:
        with self.proven(EmbeddingUse(table.dtype, self.ids_by_slot)):
            return record_embedding(self.recorder, table, self.ids, scale, self.positions if self.ids_by_slot else None)

    def normalize(self, x: Tensor, norm: Norm, residual: Tensor | None = None, scale: float = 1.0) -> Tensor:
        """A norm of its own, for where no product follows that could fold it in."""
        with self.proven(NormUse(x.shape[-1], residual is not None)):
            return record_rmsnorm(self.recorder, x, norm.weight, norm.eps, residual=residual, output_scale=scale)


class Norms:
    """Reads a model's RMSNorms. With `from_one`, safetensors hold weight − 1; a GGUF's converter has added the 1."""

    def __init__(self, config: Settings, from_one: bool = False) -> None:
        self.eps, self._from_one = config.real("rms_norm_eps", 1e-6, zero=True), from_one
        self.hidden_size = config.integer("hidden_size")

    def values(self, loader: Loader, name: str, size: int | None = None) -> Array:
        return loader.values(f"{name}.weight", size or self.hidden_size) + (self._from_one and not loader.is_gguf)

    def __call__(self, loader: Loader, name: str, size: int | None = None) -> Norm:
        return Norm(loader.tensor(self.values(loader, name, size)), self.eps)


@dataclass(frozen=True)
class Projection:
    """One dispatch: a norm if there is one, a product with one or more matrices, and an epilogue."""

    label: str
    weights: Sequence[WeightBuffer]
    norm: Norm | None = None
    epilogue: Epilogue = Epilogue()  # noqa: RUF009 (frozen)

    @property
    def width(self) -> int:
        return self.weights[0].shape[0] if self.epilogue.gated else sum(weight.shape[0] for weight in self.weights)

    def __call__(self, step: Step, x: Tensor, output: Tensor | None = None, **epilogue: Any) -> Tensor:
        output = step.recorder.empty((x.shape[0], self.width)) if output is None else output
        tail = replace(self.epilogue, **epilogue) if epilogue else self.epilogue
        problem = problem_of(x.shape[0], self.weights, tail.gated, step.precision)
        with step.proven(MatmulUse.of(problem, self.norm, tail)):
            return record_matmul(
                step.recorder,
                x,
                self.weights,
                output,
                label=self.label,
                norm=self.norm,
                epilogue=tail,
                precision=step.precision,
            )


def projection(
    loader: Loader, label: str, rows: Mapping[str, int], columns: int, norm: Norm | None = None
) -> Projection:
    """Linear layers on one input, by name with their widths. Each may have a bias."""
    weights = loader.matrices([loader.stored(f"{name}.weight", width, columns) for name, width in rows.items()])
    bias = None
    if biased := [name for name in rows if loader.has(f"{name}.bias")]:
        parts = [loader.values(f"{name}.bias", n) if name in biased else np.zeros(n) for name, n in rows.items()]
        bias = loader.tensor(np.concatenate(parts))
    return Projection(label, weights, norm, Epilogue(bias=bias))


def activation(config: Settings, key: str = "hidden_act", default: str = "silu") -> str:
    config.require(key, *_ACTIVATIONS)
    return _ACTIVATIONS[config.get(key, default)]


class Sublayer(Protocol):
    def __call__(self, step: Step, x: Tensor, residual: Tensor | None = None) -> Tensor: ...


class MLP:
    """down(act(gate(x)) · up(x)) of the normed input: the fused FFN, then the down projection."""

    def __init__(self, mlp: Loader, norm: Norm, activation: str, halves: Sequence[StoredTensor] = ()) -> None:
        hidden = norm.weight.size
        gate = halves[0] if halves else mlp.stored("gate_proj.weight", None, hidden)
        up = halves[1] if halves else mlp.stored("up_proj.weight", *gate.shape)
        weights = mlp.matrices([gate]) + mlp.matrices([up])
        self._gate_up = Projection("fused_ffn", weights, norm, Epilogue(activation=activation, gated=True))
        self._down = projection(mlp, "ffn_down", {"down_proj": hidden}, gate.shape[0])

    def __call__(self, step: Step, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self._down(step, self._gate_up(step, x), residual=residual)


@dataclass(frozen=True)
class Block:
    """The pre-norm block. Each sublayer folds in its own norm, and adds the residual in its last product."""

    mixer: Sublayer
    mlp: Sublayer

    def __call__(self, step: Step, x: Tensor) -> Tensor:
        x = self.mixer(step, x, residual=x)
        return self.mlp(step, x, residual=x)
