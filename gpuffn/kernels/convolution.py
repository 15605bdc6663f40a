"""The one product behind a convolution and both of its gradients. It reads each window where it lies in the image."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from gpuffn.kernels.batches import view_arguments, view_params
from gpuffn.kernels.convolution_schedules import MOST_TERMS, Launch, Sizes, choose_launch
from gpuffn.kernels.reduce import record_reduce
from gpuffn.runtime.bindings import Read, Write
from gpuffn.runtime.elementwise import record_elementwise
from gpuffn.runtime.kernel import builtin
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.strides import covering
from gpuffn.runtime.tensor import Tensor
from gpuffn.runtime.tracing import traced

_AXES = ("group", "feature", "image", "y", "x", "channel", "i", "j")
"""The first five are the result's, and the sum runs over the others."""
_GROUPS = range(1)
_FEATURES = range(1, 2)
_PIXELS = range(2, 5)
_TAPS = range(5, 8)
_MOST_INDICES = 1 << 21  # of pixels or of taps, for `unflattened` in the shader

_BINDINGS = {"windows": Read(), "filters": Read(), "bias": Read(), "output": Write()}
# No operand has every axis, and there is no room for strides that are always 0.
_ABSENT = {"windows": _AXES[1:2], "filters": _AXES[2:5], "bias": _AXES[2:], "output": _AXES[5:]}
_UNUSED = {f"{name}_{axis}" for name, axes in _ABSENT.items() for axis in axes}
_PARAMS = (
    {name: kind for name, kind in view_params(list(_BINDINGS), _AXES).items() if name not in _UNUSED}
    | dict.fromkeys(
        ["pixels", "columns", "splits", "team_bits", "output_split", "has_bias", "taps_are_adjacent"], "u32"
    )
    | dict.fromkeys(["height", "width", "top", "left", "y_step", "x_step", "i_step", "j_step"], "u32")
    | dict.fromkeys(["y_inverse", "x_inverse", "i_inverse", "j_inverse"], "f32")
)
KERNELS = {
    shader: builtin(f"convolution/{shader}.wgsl", _BINDINGS, _PARAMS, checked=False)
    for shader in ("tiled", "narrow", "direct", "software")
}


class Slide(NamedTuple):
    """Along one axis of an image, tap i of result y reads the value at y · stride + i · dilation + origin."""

    stride: int
    dilation: int
    origin: int


class _Product(NamedTuple):
    """The operands as views that all have the axes of `_AXES`."""

    windows: Tensor
    """It overlaps itself, and where there is padding it reaches outside the images."""
    filters: Tensor
    bias: Tensor | None
    output: Tensor
    images: Tensor
    rows: Slide
    columns: Slide

    def count(self, axes: range) -> int:
        return math.prod(self.output.shape[axis] for axis in axes)

    def part(self, axis: int, first: int, count: int) -> "_Product":
        def narrowed(view: Tensor) -> Tensor:
            shape = (*view.shape[:axis], count, *view.shape[axis + 1 :])
            return view.restrided(shape, view.strides, first * view.strides[axis])

        def moved(slide: Slide, result_axis: str, tap_axis: str) -> Slide:
            step = {result_axis: slide.stride, tap_axis: slide.dilation}.get(_AXES[axis], 0)
            return slide._replace(origin=slide.origin + first * step)

        # Where a sum is cut, only its first part has the bias.
        bias = None if first and axis in _TAPS else self.bias
        return self._replace(
            windows=narrowed(self.windows),
            filters=narrowed(self.filters),
            bias=None if bias is None else narrowed(bias),
            output=narrowed(self.output),
            rows=moved(self.rows, "y", "i"),
            columns=moved(self.columns, "x", "j"),
        )

    def writing_to(self, results: Tensor) -> "_Product":
        return self._replace(output=results.restrided(self.output.shape, (*results.strides, 0, 0, 0)))

    @property
    def results(self) -> Tensor:
        return self.output.restrided(self.output.shape[:5], self.output.strides[:5])


def _axis_to_cut(product: _Product, launch: Launch) -> int | None:
    """None if the product fits one dispatch."""
    device = product.images.device
    for view in (product.windows, product.filters, product.output, product.bias):
        if view is not None and covering(view)[0].nbytes > device.span_bytes:
            reaches = [(size - 1) * abs(stride) for size, stride in zip(view.shape, view.strides, strict=True)]
            return reaches.index(max(reaches))
    if product.count(_TAPS) > min(_MOST_INDICES, launch.splits * MOST_TERMS):
        axes = _TAPS
    elif product.count(_PIXELS) > _MOST_INDICES:
        axes = _PIXELS
    elif launch.cost > device.work_budget:
        # Cutting the longest side keeps the tiles full.
        axes = max((_GROUPS, _FEATURES, _PIXELS, _TAPS), key=product.count)
    else:
        return None
    return next((axis for axis in axes if product.output.shape[axis] > 1), None)


def _readable(windows: Tensor, images: Tensor) -> Tensor:
    """The part of the images' memory that the windows reach. It has at least one value, since it is bound."""
    reach = covering(windows)[0]
    whole = covering(images)[0]
    first = min(max(reach.start - whole.start, 0), whole.size - 1)
    end = min(reach.start + reach.size - whole.start, whole.size)
    return whole.span(first, max(1, end - first))


def _arguments(product: _Product) -> dict[str, Any]:
    windows, filters, bias, output, images, rows, columns = product
    # Something is always bound as the bias, so that a convolution and its gradients share one pipeline.
    views = {"windows": windows, "filters": filters, "bias": filters if bias is None else bias, "output": output}
    arguments = {name: value for name, value in view_arguments(views, _AXES).items() if name not in _UNUSED}
    readable = _readable(windows, images)
    steps = {
        "windows_first": windows.start - readable.start,
        "top": rows.origin,
        "left": columns.origin,
        "y_step": rows.stride,
        "x_step": columns.stride,
        "i_step": rows.dilation,
        "j_step": columns.dilation,
    }
    return {
        **arguments,
        **{name: step % 2**32 for name, step in steps.items()},
        **{f"{axis}_inverse": 1 / arguments[axis] for axis in "yxij"},
        "windows": readable,
        "height": images.shape[3],
        "width": images.shape[4],
        "pixels": product.count(_PIXELS),
        "columns": product.count(_TAPS),
        "has_bias": int(bias is not None),
        "taps_are_adjacent": int(arguments["j"] > arguments["x"]),
    }


def _record(recorder: CommandRecorder, label: str, product: _Product) -> Tensor:
    """Returns the results. They are in the product's output, unless a split sum has left them in a new tensor."""
    launch = choose_launch(product.images.device, Sizes(*map(product.count, (_GROUPS, _FEATURES, _PIXELS, _TAPS))))
    results = product.results
    if (axis := _axis_to_cut(product, launch)) is not None:
        size = product.output.shape[axis]
        halves = [product.part(axis, 0, size // 2), product.part(axis, size // 2, size - size // 2)]
        if axis in _TAPS:
            halves = [half.writing_to(recorder.empty(results.shape)) for half in halves]
        for half in halves:
            recorder.move(_record(recorder, label, half), half.results)
        if axis in _TAPS:
            record_elementwise(recorder, f"{label}_reduce", "a + b", [half.results for half in halves], results)
        return results

    shares = recorder.empty((1, launch.splits, results.size)) if launch.splits > 1 else None
    arguments = _arguments(product if shares is None else product.writing_to(shares.span(0, *results.shape)))
    if shares is not None:
        arguments["output"] = shares
    KERNELS[launch.shader].record(
        recorder,
        launch.workgroups,
        label=label,
        template=launch.template,
        cost=launch.cost,
        splits=launch.splits,
        team_bits=launch.team_bits,
        output_split=results.size,
        **arguments,
    )
    return results if shares is None else record_reduce(recorder, "sum", shares).span(0, *results.shape)


def _convolved(
    recorder: CommandRecorder,
    label: str,
    images: Tensor,
    filters: Tensor,
    output: Tensor,
    slides: Sequence[Slide],
    bias: Tensor | None,
) -> Tensor:
    if not output.size:
        return output
    if not filters.size or not images.size:
        start = 0.0 if bias is None else bias.restrided(output.shape, (*bias.strides, 0, 0, 0))
        record_elementwise(recorder, "fill", "a", [start], output)
        return output
    rows, columns = slides
    shape = (*output.shape, *filters.shape[2:])
    group, channel, image, down, across = images.strides
    result_strides = (group, 0, image, rows.stride * down, columns.stride * across)
    tap_strides = (channel, rows.dilation * down, columns.dilation * across)
    product = _Product(
        windows=images.restrided(shape, result_strides + tap_strides, rows.origin * down + columns.origin * across),
        filters=filters.restrided(shape, (*filters.strides[:2], 0, 0, 0, *filters.strides[2:])),
        bias=None if bias is None else bias.restrided(shape, (*bias.strides, 0, 0, 0, 0, 0, 0)),
        output=output.restrided(shape, (*output.strides, 0, 0, 0)),
        images=images,
        rows=rows,
        columns=columns,
    )
    return _record(recorder, label, product)


@traced
def record_convolution(
    recorder: CommandRecorder,
    label: str,
    images: Tensor,
    filters: Tensor,
    output: Tensor,
    slides: Sequence[Slide],
    bias: Tensor | None = None,
) -> None:
    """Slide each group's filters over its images, which count as 0 outside their edges. All are f32, with any strides.

    `images` is [groups, channels, images, height, width], `filters` is [groups, features, channels, i, j], `output` is
    [groups, features, images, y, x], and `bias` is [groups, features].
    """
    recorder.move(_convolved(recorder, label, images, filters, output, slides, bias), output)


@traced
def record_new_convolution(
    recorder: CommandRecorder,
    label: str,
    images: Tensor,
    filters: Tensor,
    shape: tuple[int, ...],
    slides: Sequence[Slide],
) -> Tensor:
    """The same into a new tensor of that shape, which saves a copy where the sums are split."""
    return _convolved(recorder, label, images, filters, recorder.empty(shape), slides, None)
