"""What a LoRA adds to a product. The product takes it as a bias for each token, so its own weights stay packed."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpuffn.checks import Array
from gpuffn.kernels.families import family_of
from gpuffn.kernels.matmul import Norm
from gpuffn.kernels.operands import groups
from gpuffn.kernels.schedules import VECTOR_BATCH
from gpuffn.runtime.bindings import Read, Write
from gpuffn.runtime.device import Device
from gpuffn.runtime.kernel import builtin
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import Tensor, tensor

_MOST_RANK = 256
_MOST_REPEATED = 1 << 18  # values of `a`, which every workgroup reads
_MOST_SHARE = 2048  # rows for one workgroup
LORA = builtin(
    "lora.wgsl",
    dict.fromkeys(["input", "a", "b"], Read(quads=True))
    | {
        "norm_weight": Read(quads=True, optional=True),
        "reach": Read("u32"),
        "bias": Read(optional=True),
        "output": Write(),
    },
    dict.fromkeys(["tokens", "rows", "columns", "rank", "share"], "u32") | {"eps": "f32"},
    checked=False,
)


class Factors(NamedTuple):
    """The LoRAs of several projections of one input, as one."""

    a: Tensor
    """[rank, in]"""
    b: Tensor
    """[out, rank], and zero wherever a row meets another projection's ranks."""
    reach: Tensor
    """For each row of `b`, the first of its own quads, and in the high half their end."""

    @classmethod
    def joined(cls, device: Device, rows: int, parts: Sequence[tuple[Array, Array, Array]]) -> "Factors":
        """Each part is a projection's a and b, and the rows of the whole output that it has."""
        quads = np.cumsum([0, *(groups(len(own), 4) for own, _, _ in parts)])
        a, b = np.zeros((4 * quads[-1], parts[0][0].shape[1]), np.float32), np.zeros((rows, 4 * quads[-1]), np.float32)
        reach = np.zeros(rows, np.uint32)
        for (own_a, own_b, places), first, end in zip(parts, quads, quads[1:], strict=False):
            ranks = slice(4 * first, 4 * first + len(own_a))
            a[ranks], b[places, ranks], reach[places] = own_a, own_b, first | end << 16
        return cls(*(tensor(each, device=device) for each in (a, b, reach)))

    def suit_one_dispatch(self, x: Tensor) -> bool:
        """Otherwise two plain products are faster."""
        is_small = len(x) <= VECTOR_BATCH and len(self.a) <= _MOST_RANK and self.a.size <= _MOST_REPEATED
        fits = max(self.b.nbytes, 4 * len(x) * len(self.b)) <= x.device.span_bytes
        return is_small and fits and x.is_contiguous and not (x.shape[1] % 4 or x.start % 4)


def record_lora(
    recorder: CommandRecorder, x: Tensor, factors: Factors, norm: Norm | None, bias: Tensor | None
) -> Tensor:
    (tokens, columns), (rows, rank) = x.shape, factors.b.shape
    output, share = recorder.empty((tokens, rows)), groups(rows, groups(rows, _MOST_SHARE))
    LORA.record(
        recorder,
        tokens * groups(rows, share),
        constants={"WORKGROUP_SIZE": 256 if family_of(recorder.device).cooperative else 8},
        **factors._asdict(),
        input=x,
        norm_weight=norm.weight if norm else None,
        bias=bias,
        output=output,
        tokens=tokens,
        rows=rows,
        columns=columns,
        rank=rank,
        share=share,
        eps=norm.eps if norm else 0.0,
    )
    return output
