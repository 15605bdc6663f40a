"""Several LoRAs of one layer, of which each token reads only its own."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpuffn.errors import UnsupportedError
from gpuffn.kernels.families import family_of
from gpuffn.kernels.lora import Part, bundle_count, joined_parts, record_one_dispatch, suits_one_dispatch
from gpuffn.kernels.lora_tiles import Tiles
from gpuffn.kernels.matmul import Norm
from gpuffn.kernels.operands import groups
from gpuffn.runtime.bindings import Read, Write
from gpuffn.runtime.device import Device
from gpuffn.runtime.kernel import builtin
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import Tensor, tensor

_ENTRY_WORDS = 4
_UP_INVOCATIONS = 64
_PLACES = dict.fromkeys(["tiles", "reach"], Read("u32"))
DOWN = builtin(
    "lora_down.wgsl",
    dict.fromkeys(["input", "a"], Read(quads=True))
    | _PLACES
    | {"norm_weight": Read(quads=True, optional=True), "low": Write(quads=True)},
    dict.fromkeys(["tile_count", "columns", "rank_quads"], "u32") | {"eps": "f32"},
    checked=False,
)
UP = builtin(
    "lora_up.wgsl",
    dict.fromkeys(["low", "b"], Read(quads=True)) | _PLACES | {"bias": Read(optional=True), "output": Write()},
    dict.fromkeys(["tile_count", "rows", "bundles", "rank_quads"], "u32"),
    checked=False,
)


class Bank(NamedTuple):
    """The `Factors` of each slot, flat and one after another. No LoRA is padded to another's rank."""

    a: Tensor
    b: Tensor
    reach: Tensor
    """It starts with an entry for each slot: its quads of ranks, and where its a, its b and its reach start."""
    rows: int
    rank: int
    """The highest rank of any slot."""

    @classmethod
    def joined(cls, device: Device, rows: int, slots: Sequence[Sequence[Part]]) -> "Bank":
        """A slot with no parts adds nothing. At least one has some."""
        entries = np.zeros((len(slots), _ENTRY_WORDS), np.uint32)
        all_a = []
        all_b = []
        reaches = []
        a_start = 0
        b_start = 0
        for index, parts in enumerate(slots):
            reach_start = entries.size + index * bundle_count(rows)
            if not parts:
                entries[index] = 0, 0, 0, reach_start
                reaches.append(np.zeros(bundle_count(rows), np.uint32))
                continue
            a, b, reach = joined_parts(rows, parts)
            a = np.pad(a, [(0, 0), (0, -a.shape[1] % 4)])
            entries[index] = len(a) // 4, a_start, b_start, reach_start
            all_a.append(a.ravel())
            all_b.append(b.ravel())
            reaches.append(reach)
            a_start += a.size // 4
            b_start += b.size // 4
        arrays = [np.concatenate(each) for each in (all_a, all_b, [entries.ravel(), *reaches])]
        largest = max(each.nbytes for each in arrays)
        if largest > device.span_bytes:
            raise UnsupportedError(
                f"The LoRAs of one layer take {largest:,} bytes together, over the {device.span_bytes:,} that a shader "
                "can read on this device. Load fewer of them, or ones of lower ranks."
            )
        on_a, on_b, on_reach = (tensor(each, device=device) for each in arrays)
        return cls(on_a, on_b, on_reach, rows, 4 * int(entries[:, 0].max()))

    def suits_one_dispatch(self, x: Tensor, tiles: Tiles) -> bool:
        return tiles.tiling.tile_tokens == 1 and suits_one_dispatch(x, self.rank)


def record_bank_at_once(
    recorder: CommandRecorder, x: Tensor, bank: Bank, tiles: Tiles, norm: Norm | None, bias: Tensor | None
) -> Tensor:
    factors = {"a": bank.a, "b": bank.b, "reach": bank.reach, "tiles": tiles.words}
    return record_one_dispatch(recorder, x, factors, bank.rows, bank.rank, norm, bias)


def record_bank_in_halves(
    recorder: CommandRecorder, x: Tensor, bank: Bank, tiles: Tiles, norm: Norm | None, bias: Tensor | None
) -> Tensor:
    tokens, columns = x.shape
    tiling = tiles.tiling
    rank_quads = bank.rank // 4
    low = recorder.empty((tokens, bank.rank))
    DOWN.record(
        recorder,
        tiling.tile_count * rank_quads,
        label="lora",
        constants={"WORKGROUP_SIZE": 128 if family_of(recorder.device).cooperative else 8},
        template={"tile_tokens": tiling.tile_tokens, "aligned": columns % 4 == 0},
        cost=tokens * bank.rank * columns,
        input=x,
        a=bank.a,
        tiles=tiles.words,
        reach=bank.reach,
        norm_weight=norm.weight if norm else None,
        low=low,
        tile_count=tiling.tile_count,
        columns=columns,
        rank_quads=rank_quads,
        eps=norm.eps if norm else 0.0,
    )
    output = recorder.empty((tokens, bank.rows))
    bundles = bundle_count(bank.rows)
    UP.record(
        recorder,
        tiling.tile_count * groups(bundles, _UP_INVOCATIONS),
        label="lora",
        constants={"WORKGROUP_SIZE": _UP_INVOCATIONS},
        template={"tile_tokens": tiling.tile_tokens},
        cost=tokens * bank.rank * bank.rows,
        low=low,
        b=bank.b,
        tiles=tiles.words,
        reach=bank.reach,
        bias=bias,
        output=output,
        tile_count=tiling.tile_count,
        rows=bank.rows,
        bundles=bundles,
        rank_quads=rank_quads,
    )
    return output
