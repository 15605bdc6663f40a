"""The layers that all decoders are made of. Each reads its weights from a checkpoint, and joins the open recorder.

Every op here runs within `proven`, so that its shader has given a known answer on this adapter first.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpuffn.io.loader import Loader
from gpuffn.kernels.embedding import record_embedding
from gpuffn.kernels.matmul import Epilogue, Norm, record_matmul
from gpuffn.kernels.problem import Problem
from gpuffn.kernels.rmsnorm import record_rmsnorm
from gpuffn.kernels.stages import current_stage
from gpuffn.models.batch import Batch
from gpuffn.models.config import DecoderConfig
from gpuffn.nn.module import Module, Parameter
from gpuffn.ops.common import recorder
from gpuffn.ops.linear import ACTIVATIONS, fused_ffn, linear
from gpuffn.ops.norms import rms_norm
from gpuffn.runtime.tape import is_taping
from gpuffn.runtime.tensor import Tensor
from gpuffn.runtime.weight import WeightBuffer
from gpuffn.verify.proof import proven
from gpuffn.verify.uses import EmbeddingUse, MatmulUse, NormUse


@functools.lru_cache(maxsize=256)
def _matmul_use(problem: tuple[Any, ...], **options: Any) -> MatmulUse:
    """Every layer asks the same few, so they are kept. `problem` has the fields of a `Problem`."""
    return MatmulUse(Problem(*problem), **options)


class Embedding(Module):
    def __init__(self, weight: WeightBuffer) -> None:
        self.weight = weight

    def __call__(self, batch: Batch, *, scale: float = 1.0) -> Tensor:
        return self.rows(batch.ids, scale, batch.drawn)

    def rows(self, ids: Tensor, scale: float = 1.0, drawn: Tensor | None = None) -> Tensor:
        with proven(self.weight.device, EmbeddingUse(self.weight.dtype, drawn is not None)):
            return record_embedding(recorder(), self.weight, ids, scale, drawn)


class RMSNorm(Module):
    """Give it to a `Linear` as `norm=`, or call it where no product follows. Its weight has the config's offset in it."""

    def __init__(
        self, config: DecoderConfig, weights: Loader, size: int | None = None, name: str = "weight", scale: float = 1.0
    ) -> None:
        values = scale * weights.values(name, size or config.hidden_size) + config.norm_offset
        self.weight, self.eps = Parameter(values, device=weights.device), config.rms_norm_eps

    def __call__(self, x: Tensor, *, residual: Tensor | None = None, scale: float = 1.0) -> Tensor:
        """(norm(x) + residual) · scale, in one dispatch."""
        with proven(x.device, NormUse(x.shape[-1], residual is not None)):
            if not is_taping():
                return record_rmsnorm(recorder(), x, self.weight, self.eps, residual=residual, output_scale=scale)
            y = rms_norm(x, self.weight, self.eps)  # a gradient needs the plain ops
        y = y if residual is None else y + residual
        return y if scale == 1 else y * scale


class Rows(NamedTuple):
    """Some rows of one of the checkpoint's projections."""

    name: str
    first: int
    count: int  # type: ignore[assignment]


class Linear(Module):
    """`gf.linear` on packed weights. Several projections of one input are one layer, with their outputs side by side."""

    sources: tuple[Rows, ...] = ()
    adapter: Callable[[Tensor, RMSNorm | None, Tensor | None], Tensor] | None = None
    """A LoRA. From the input, its norm and the bias, it makes a bias for each token."""
    is_trained = False
    """Its model is being fine-tuned."""

    def __init__(
        self, parts: Sequence[WeightBuffer], label: str, precision: str, bias: Parameter | None = None
    ) -> None:
        """There is more than one of `parts` where the projections differ in dtype. `label` names it in a profile."""
        self.weight = parts[0] if len(parts) == 1 else tuple(parts)
        self.bias, self.label, self.precision = bias, label, precision
        self.in_features, self.out_features = parts[0].shape[1], sum(part.shape[0] for part in parts)
        self.dtypes = tuple(part.dtype for part in parts)

    @classmethod
    def load(
        cls,
        weights: Loader,
        outputs: Mapping[str, int | None],
        inputs: int,
        label: str,
        bias: bool = True,
        exact: bool = False,
    ) -> "Linear":
        """`outputs` has each projection's name and width, or None for any width. With `bias`, each may have one.

        An `exact` one is never quantized.
        """
        stored = {name: weights.stored(f"{name}.weight", width, inputs) for name, width in outputs.items()}
        parts, joined = weights.matrices(list(stored.values()), exact=exact), None
        if bias and any(weights.has(f"{name}.bias") for name in outputs):
            widths = {f"{name}.bias": each.shape[0] for name, each in stored.items()}
            biases = [weights.values(name, n) if weights.has(name) else np.zeros(n) for name, n in widths.items()]
            joined = Parameter(np.concatenate(biases), device=weights.device)
        return cls(parts, label, "exact" if exact else weights.precision, joined)

    @property
    def parts(self) -> tuple[WeightBuffer, ...]:
        return self.weight if isinstance(self.weight, tuple) else (self.weight,)

    def __call__(
        self,
        x: Tensor,
        *,
        norm: RMSNorm | None = None,
        activation: str | None = None,
        multiplier: Tensor | None = None,
        scale: float = 1.0,
        softcap: float | None = None,
        residual: Tensor | None = None,
        output_buffer: Tensor | None = None,
    ) -> Tensor:
        if norm and is_taping():  # fused, its gradient would take the product once more
            x, norm = norm(x), None
        bias = self.adapter(x, norm, self.bias) if self.adapter else self.bias
        use = _matmul_use(
            (x.shape[0], self.out_features, self.in_features, self.dtypes, False, self.precision, current_stage()),
            norm=norm is not None,
            bias=bias is not None,
            activation=activation,
            multiplier=multiplier is not None,
            soft_limit=softcap is not None,
            residual=residual is not None,
        )
        with proven(x.device, use):
            return linear(
                x,
                self.weight,
                bias,
                norm=norm,
                activation=activation,
                multiplier=multiplier,
                scale=scale,
                softcap=softcap,
                residual=residual,
                precision=self.precision,
                output_buffer=output_buffer,
                label=self.label,
            )


def gated(x: Tensor, gate_proj: Linear, up_proj: Linear, *, norm: RMSNorm, activation: str) -> Tensor:
    """activation(gate_proj(norm(x))) · up_proj(norm(x)), by `gf.fused_ffn`. Neither projection has a bias."""
    if gate_proj.is_trained:
        normed = norm(x)
        if not is_taping():  # fused, the gradient would take both products once more
            return up_proj(normed, multiplier=gate_proj(normed, activation=activation))
        return ACTIVATIONS[activation](gate_proj(normed)) * up_proj(normed)
    (gate,), (up,), precision = gate_proj.parts, up_proj.parts, gate_proj.precision
    problem = x.shape[0], *gate.shape, gate_proj.dtypes + up_proj.dtypes, True, precision, current_stage()
    biases = gate_proj.adapter(x, norm, None) if gate_proj.adapter else None  # of both, in turns
    with proven(x.device, _matmul_use(problem, norm=True, bias=biases is not None, activation=activation)):
        if biases is None:
            return fused_ffn(x, gate, up, norm=norm, activation=activation, precision=precision)
        options: dict[str, Any] = {
            "norm": Norm(norm.weight, norm.eps),
            "epilogue": Epilogue(biases, activation, gated=True),
        }
        output = recorder().empty((len(x), gate.shape[0]))
        return record_matmul(recorder(), x, [gate, up], output, label="fused_ffn", precision=precision, **options)
