"""What a LoRA adds to a product. The product takes it as a bias for each token, so its own weights stay packed."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpuffn.checks import Array
from gpuffn.kernels.families import family_of
from gpuffn.kernels.matmul import Norm
from gpuffn.kernels.operands import groups
from gpuffn.kernels.problem import VECTOR_BATCH
from gpuffn.kernels.stages import Stage, current_stage
from gpuffn.runtime.bindings import Read, Write
from gpuffn.runtime.device import Device
from gpuffn.runtime.kernel import builtin
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import Tensor, tensor

_MOST_RANK = 256
_MOST_REPEATED = 1 << 18  # values of `a`, which every workgroup reads
_MOST_SHARE = 512  # bundles for one workgroup
LORA = builtin(
    "lora.wgsl",
    dict.fromkeys(["input", "a", "b"], Read(quads=True))
    | {
        "norm_weight": Read(quads=True, optional=True),
        "reach": Read("u32"),
        "tiles": Read("u32", optional=True),
        "bias": Read(optional=True),
        "output": Write(),
    },
    dict.fromkeys(["tokens", "rows", "columns", "rank", "bundles", "share"], "u32") | {"eps": "f32"},
    checked=False,
)
Part = tuple[Array, Array, Array]
"""A projection's a and b, and the rows of the whole output that it has."""


def bundle_count(rows: int) -> int:
    return 2 * groups(rows, 8)


def joined_parts(rows: int, parts: Sequence[Part]) -> tuple[Array, Array, Array]:
    """Return the values of the `Factors` of a layer that has `rows` outputs."""
    quads = np.cumsum([0, *(groups(len(own), 4) for own, _, _ in parts)])
    a = np.zeros((4 * quads[-1], parts[0][0].shape[1]), np.float32)
    b = np.zeros((rows, 4 * quads[-1]), np.float32)
    firsts = np.full(bundle_count(rows), quads[-1])
    ends = np.zeros(bundle_count(rows), int)
    for (own_a, own_b, places), first, end in zip(parts, quads, quads[1:], strict=False):
        ranks = slice(4 * first, 4 * first + len(own_a))
        a[ranks] = own_a
        b[places, ranks] = own_b
        bundles = places // 8 * 2 + places % 2
        firsts[bundles] = np.minimum(firsts[bundles], first)
        ends[bundles] = end
    return a, b, (firsts | ends << 16).astype(np.uint32)


def suits_one_dispatch(x: Tensor, rank: int) -> bool:
    """Otherwise two products are faster, or give a prompt's token the same bits in any step."""
    if current_stage() is Stage.PROMPT:
        return False
    is_small = len(x) <= VECTOR_BATCH and rank <= _MOST_RANK and rank * x.shape[1] <= _MOST_REPEATED
    return is_small and x.is_contiguous and not (x.shape[1] % 4 or x.start % 4)


class Factors(NamedTuple):
    """The LoRAs of several projections of one input, as one."""

    a: Tensor
    """[rank, in]"""
    b: Tensor
    """[out, rank], and zero wherever a row meets another projection's ranks."""
    reach: Tensor
    """For each bundle of four rows of `b`, the first quad that is not zeros, and in the high half the end of those."""

    @classmethod
    def joined(cls, device: Device, rows: int, parts: Sequence[Part]) -> "Factors":
        return cls(*(tensor(each, device=device) for each in joined_parts(rows, parts)))

    def suit_one_dispatch(self, x: Tensor) -> bool:
        fits = max(self.b.nbytes, 4 * len(x) * len(self.b)) <= x.device.span_bytes
        return fits and suits_one_dispatch(x, len(self.a))


def record_lora(
    recorder: CommandRecorder, x: Tensor, factors: Factors, norm: Norm | None, bias: Tensor | None
) -> Tensor:
    rows, rank = factors.b.shape
    return record_one_dispatch(recorder, x, factors._asdict(), rows, rank, norm, bias)


def record_one_dispatch(
    recorder: CommandRecorder,
    x: Tensor,
    factors: Mapping[str, Any],
    rows: int,
    rank: int,
    norm: Norm | None,
    bias: Tensor | None,
) -> Tensor:
    """`factors` has the bindings of one LoRA, or those of a bank with its tiles."""
    tokens, columns = x.shape
    output = recorder.empty((tokens, rows))
    bundles = bundle_count(rows)
    share = groups(bundles, groups(bundles, _MOST_SHARE))
    LORA.record(
        recorder,
        tokens * groups(bundles, share),
        constants={"WORKGROUP_SIZE": 256 if family_of(recorder.device).cooperative else 8},
        **factors,
        input=x,
        norm_weight=norm.weight if norm else None,
        bias=bias,
        output=output,
        tokens=tokens,
        rows=rows,
        columns=columns,
        rank=rank,
        bundles=bundles,
        share=share,
        eps=norm.eps if norm else 0.0,
    )
    return output
