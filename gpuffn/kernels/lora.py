"""What a LoRA adds to a product. The product takes it as a bias for each token, so its own weights stay packed."""

from collections.abc import Sequence
from typing import NamedTuple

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
        "bias": Read(optional=True),
        "output": Write(),
    },
    dict.fromkeys(["tokens", "rows", "columns", "rank", "bundles", "share"], "u32") | {"eps": "f32"},
    checked=False,
)


class Factors(NamedTuple):
    """The LoRAs of several projections of one input, as one."""

    a: Tensor
    """[rank, in]"""
    b: Tensor
    """[out, rank], and zero wherever a row meets another projection's ranks."""
    reach: Tensor
    """For each bundle of four rows of `b`, the first quad that is not zeros, and in the high half the end of those."""

    @classmethod
    def joined(cls, device: Device, rows: int, parts: Sequence[tuple[Array, Array, Array]]) -> "Factors":
        """Each part is a projection's a and b, and the rows of the whole output that it has."""
        quads = np.cumsum([0, *(groups(len(own), 4) for own, _, _ in parts)])
        a, b = np.zeros((4 * quads[-1], parts[0][0].shape[1]), np.float32), np.zeros((rows, 4 * quads[-1]), np.float32)
        firsts, ends = np.full(2 * groups(rows, 8), quads[-1]), np.zeros(2 * groups(rows, 8), int)
        for (own_a, own_b, places), first, end in zip(parts, quads, quads[1:], strict=False):
            ranks = slice(4 * first, 4 * first + len(own_a))
            a[ranks], b[places, ranks], bundles = own_a, own_b, places // 8 * 2 + places % 2
            firsts[bundles], ends[bundles] = np.minimum(firsts[bundles], first), end
        return cls(*(tensor(each, device=device) for each in (a, b, (firsts | ends << 16).astype(np.uint32))))

    def suit_one_dispatch(self, x: Tensor) -> bool:
        """Otherwise two plain products are faster, or give a prompt's token the same bits in any step."""
        if current_stage() is Stage.PROMPT:
            return False
        is_small = len(x) <= VECTOR_BATCH and len(self.a) <= _MOST_RANK and self.a.size <= _MOST_REPEATED
        fits = max(self.b.nbytes, 4 * len(x) * len(self.b)) <= x.device.span_bytes
        return is_small and fits and x.is_contiguous and not (x.shape[1] % 4 or x.start % 4)


def record_lora(
    recorder: CommandRecorder, x: Tensor, factors: Factors, norm: Norm | None, bias: Tensor | None
) -> Tensor:
    (tokens, columns), (rows, rank) = x.shape, factors.b.shape
    output, bundles = recorder.empty((tokens, rows)), len(factors.reach)
    share = groups(bundles, groups(bundles, _MOST_SHARE))
    LORA.record(
        recorder,
        tokens * groups(bundles, share),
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
        bundles=bundles,
        share=share,
        eps=norm.eps if norm else 0.0,
    )
    return output
