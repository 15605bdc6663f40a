"""The dispatches of one matrix product whose operands all fit their bindings."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from gpuffn.formats.format import RUN
from gpuffn.kernels.operands import chunks, groups
from gpuffn.kernels.problem import VECTOR_BATCH, Schedule
from gpuffn.kernels.staging import bytes_on_host
from gpuffn.runtime.bindings import Read, Weights, Write
from gpuffn.runtime.commands import BUS_BYTE_COST
from gpuffn.runtime.kernel import builtin
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import Tensor
from gpuffn.runtime.weight import PackedRows, Strided

SLOTS = ("w0", "w1", "w2")
_INPUT = {"input": Read("float", quads=True), "norm_weight": Read("float", quads=True, optional=True)}
_INPUT_PARAMS = dict.fromkeys(["tokens", "columns", "token_stride", "column_stride"], "u32") | {"norm_offset": "f32"}
EPILOGUE = {
    "inv_rms": Read(optional=True),
    "bias": Read("float", optional=True),
    "multiplier": Read(optional=True),
    "residual": Read("float", optional=True),
    "output": Write("float", optional=True),
}
EPILOGUE_PARAMS = dict.fromkeys(["output_stride", "multiplier_stride", "bias_stride", "width", "splits"], "u32")
EPILOGUE_PARAMS |= dict.fromkeys(["alpha", "limit", "eps"], "f32")
ROUTE_PARAMS = dict.fromkeys(["route_count", "first_expert", "experts", "input_share"], "u32")
# Only the kernels for experts have those parameters, since on Intel every parameter takes up a register.
_ROUNDED_INPUT = {"input": Read("u32", quads=True)}
KERNELS = {
    (shader, routed): builtin(
        f"matmul/{shader}.wgsl",
        _INPUT
        | ({} if shader in ("software", "vector", "tiled") else _ROUNDED_INPUT)
        | dict.fromkeys(SLOTS, Weights(optional=True))
        | EPILOGUE
        | {"partials": Write(optional=True), "routes": Read("u32", quads=True, optional=True)},
        _INPUT_PARAMS | EPILOGUE_PARAMS | (ROUTE_PARAMS if routed else {}),
        checked=shader == "software",  # it reads ahead, past the last row
    )
    for shader in ("software", "vector", "tiled", "vector_integers", "tiled_int8", "matrix")
    for routed in (False, True)
}
_ROUNDING = _INPUT | {"inv_rms": Read(optional=True), "rounded": Write("u32", quads=True), "factors": Write()}
_ROUNDING_PARAMS = _INPUT_PARAMS | {"eps": "f32"}
TO_INTEGERS = builtin("matmul/to_integers.wgsl", _ROUNDING, _ROUNDING_PARAMS, checked=False)
TO_HALVES = builtin("matmul/to_halves.wgsl", _ROUNDING, _ROUNDING_PARAMS, checked=False)
REDUCE = builtin("matmul/reduce.wgsl", {"partials": Read()} | EPILOGUE, {"tokens": "u32"} | EPILOGUE_PARAMS)


class Activations(NamedTuple):
    """What shaders/matmul/input.wgsl reads."""

    rows: Strided
    norm_weight: Tensor | None
    norm_offset: bool
    rounded: Tensor | None = None
    """Where the schedule rounds them, the result of that. The norm's weight is in it."""

    @property
    def template(self) -> dict[str, bool]:
        rows = self.rows
        return {"aligned": rows.shape[1] % RUN == 0 and rows.strides[0] % 4 == 0 and not rows.transposed}

    @property
    def arguments(self) -> dict[str, Any]:
        (tokens, columns), (token_stride, column_stride) = self.rows.shape, self.rows.strides
        return {
            "input": self.rows.tensor if self.rounded is None else self.rounded,
            "norm_weight": self.norm_weight if self.rounded is None else None,
            "norm_offset": float(self.norm_offset),
            "tokens": tokens,
            "columns": columns,
            "token_stride": token_stride,
            "column_stride": column_stride,
        }


class Ending(NamedTuple):
    """What shaders/matmul/epilogue.wgsl reads."""

    template: dict[str, Any]
    params: dict[str, Any]
    tensors: dict[str, Any]


class Routes(NamedTuple):
    """For weights that are stacks of experts."""

    tiles: Tensor
    """u32 [tiles, 4]: an expert, its first row of the output, and the row after its last."""
    first_expert: int
    experts: int
    """Those that the weights hold. Tiles of other experts are passed over."""
    input_share: int
    """The consecutive rows of the output that have one row of the input. More than 1 needs a schedule of one token."""

    @property
    def arguments(self) -> dict[str, Any]:
        return {"routes": self.tiles} | dict(zip(ROUTE_PARAMS, (len(self.tiles), *self[1:]), strict=True))

    def within_budget(self, tile_work: int) -> Iterator["Routes"]:
        """The same routes, in pieces whose multiply-adds each fit a submit."""
        step = max(1, self.tiles.device.work_budget // tile_work)
        for first, count in chunks(len(self.tiles), step):
            yield self._replace(tiles=self.tiles.span(4 * first, count, 4))


def rounded_words(schedule: Schedule, columns: int) -> int:
    """The size of one token's activations after `record_rounding`, or 0 where the schedule reads them as they are."""
    runs = groups(columns, RUN)
    return {"f32": 0, "f16": 32 * groups(runs, 2), "int16": 20 * runs, "int8": 12 * runs}[schedule.activations]


def record_rounding(
    recorder: CommandRecorder, label: str, schedule: Schedule, input: Activations, eps: float, inv_rms: Tensor | None
) -> tuple[Activations, Tensor | None]:
    """The activations as the schedule reads them, and the factor for each token's sums, which has the norm's in it."""
    if schedule.activations == "f32":
        return input, inv_rms
    tokens, columns = input.rows.shape
    rounded = recorder.empty((tokens, rounded_words(schedule, columns)), "u32")
    factors = recorder.empty(tokens)
    (TO_HALVES if schedule.activations == "f16" else TO_INTEGERS).record(
        recorder,
        tokens,
        label=f"{label}_quantize",
        template=input.template | {"activations": schedule.activations},
        inv_rms=inv_rms,
        rounded=rounded,
        factors=factors,
        eps=eps,
        **input.arguments,
    )
    return input._replace(rounded=rounded), factors


def record_dispatches(
    recorder: CommandRecorder,
    label: str,
    schedule: Schedule,
    input: Activations,
    weights: Sequence[PackedRows | Strided],
    widths: Sequence[int],
    ending: Ending,
    routes: Routes | None = None,
) -> None:
    """The product, and after it the end of a split sum."""
    (tokens, columns), width, gated = input.rows.shape, sum(widths), ending.template["gated"]
    slots, sums = SLOTS[: len(weights)], 2 * width if gated else width
    arguments = input.arguments | dict(zip(slots, weights, strict=True)) | (routes.arguments if routes else {})
    token_tiles = len(routes.tiles) if routes else groups(tokens, schedule.group_tokens)
    splits = max(1, min(schedule.splits, recorder.device.span_bytes // (4 * tokens * sums)))
    shares: dict[str, Any] = {"partials": recorder.empty((splits, tokens, sums))} if splits > 1 else {}
    # A split sum ends in another kernel, so this one need not be compiled for each ending.
    own_ending = ending.template | ({"activation": None, "soft_limit": False, "accumulate": False} if shares else {})
    products = (slots,) if gated else tuple((slot,) for slot in slots)
    params: dict[str, Any] = ending.params | {"width": width, "splits": splits}
    bus_bytes = bytes_on_host(weights) * token_tiles // (routes.experts if routes else 1)
    KERNELS[schedule.shader, routes is not None].record(
        recorder,
        splits * token_tiles * sum(groups(each, schedule.group_rows) for each in widths),
        label=label,
        cost=sums
        * columns
        * (token_tiles * max(schedule.group_tokens, VECTOR_BATCH) if routes else max(tokens, VECTOR_BATCH))
        + BUS_BYTE_COST * bus_bytes,
        constants=schedule.constants,
        template={**schedule.template, **input.template, **own_ending, "products": products},
        **(arguments | params | (shares or ending.tensors)),
    )
    if shares:
        REDUCE.record(
            recorder,
            groups(tokens * width, 256),
            label=f"{label}_reduce",
            template=ending.template,
            tokens=tokens,
            **(params | shares | ending.tensors),
        )
