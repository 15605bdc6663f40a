"""JAX's random numbers, on the GPU.

Keys are NumPy arrays, or else u32 tensors, which a graph reads anew at each replay. Those made from a tensor are tensors.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpuffn import checks
from gpuffn.checks import Array
from gpuffn.errors import ArgumentError, ArgumentTypeError
from gpuffn.kernels.operands import Operand, as_floats
from gpuffn.kernels.threefry import (
    checked_shape,
    derive_on_host,
    key_words,
    record_categorical,
    record_draw,
    record_threefry2x32,
)
from gpuffn.ops.shapes import stack
from gpuffn.runtime.closure import note_operands
from gpuffn.runtime.device import Device
from gpuffn.runtime.op import device_of, recording
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import Tensor, tensor, tensors_device
from gpuffn.verify.families import THREEFRY
from gpuffn.verify.proof import proving

_record_draw = proving(record_draw, THREEFRY)
_record_threefry2x32 = proving(record_threefry2x32, THREEFRY)
_record_categorical = proving(record_categorical, THREEFRY)

Shape = int | Sequence[int]


def key(seed: int) -> Array:
    """The key of a 64-bit seed: its high word, then its low word."""
    return key_words(checks.integer("seed", seed, -(2**63), 2**64 - 1))


def _derive_on_device(key: Operand, counters: Array | Tensor) -> Tensor:
    def work(active: CommandRecorder) -> Tensor:
        low = counters.astype("u32") if isinstance(counters, Tensor) else counters
        words = _record_threefry2x32(active, key, np.zeros(counters.shape, np.uint32), low)
        return _noted(stack(words, axis=-1), key, counters)

    return recording(None, device_of([key, counters]), "derive_keys", work)


def _noted(draw: Tensor, *operands: object) -> Tensor:
    """No gradient passes through a draw, but `checkpoint` must learn what it was drawn from."""
    note_operands(operands, [draw])
    return draw


def split(key: Operand, num: Shape = 2) -> Any:
    """Independent keys, of shape [num, 2]."""
    sizes = checked_shape(num)
    counters = np.arange(np.prod(sizes, dtype=np.int64), dtype=np.uint32)
    derive = _derive_on_device if tensors_device(key) else derive_on_host
    return derive(key, counters).reshape(*sizes, 2)


def fold_in(key: Operand, data: int | Tensor) -> Any:
    """A new key from `key` and a 32-bit integer, which may be in a tensor."""
    if isinstance(data, Tensor):
        if data.is_float or data.size != 1:
            raise ArgumentTypeError(f"data must be one integer, got {data}")
        return _derive_on_device(key, data).reshape(2)
    counter = np.array([checks.integer("data", data, -(2**31), 2**32 - 1) % 2**32], np.uint32)
    derive = _derive_on_device if tensors_device(key) else derive_on_host
    return derive(key, counter).reshape(2)


def _draw(
    kind: str,
    key: Operand,
    shape: Shape,
    recorder: CommandRecorder | None,
    device: Device | None,
    a: float = 0.0,
    b: float = 0.0,
) -> Tensor:
    return recording(
        recorder,
        device or device_of([key]),
        kind,
        lambda active: _noted(_record_draw(active, kind, key, shape, a, b), key),
    )


def bits(
    key: Operand, shape: Shape = (), *, recorder: CommandRecorder | None = None, device: Device | None = None
) -> Tensor:
    """Random u32 words."""
    return _draw("bits", key, shape, recorder, device)


def uniform(
    key: Operand,
    shape: Shape = (),
    minval: float = 0.0,
    maxval: float = 1.0,
    *,
    recorder: CommandRecorder | None = None,
    device: Device | None = None,
) -> Tensor:
    """f32 values from `minval` up to `maxval`."""
    low = checks.real("minval", minval)
    width = float(np.float32(checks.real("maxval", maxval, low))) - float(np.float32(low))
    return _draw("uniform", key, shape, recorder, device, low, checks.real("maxval − minval", width))


def normal(
    key: Operand, shape: Shape = (), *, recorder: CommandRecorder | None = None, device: Device | None = None
) -> Tensor:
    """f32 values with a mean of 0 and a deviation of 1."""
    return _draw("normal", key, shape, recorder, device)


def bernoulli(
    key: Operand,
    p: Operand = 0.5,
    shape: Shape | None = None,
    *,
    recorder: CommandRecorder | None = None,
    device: Device | None = None,
) -> Tensor:
    """True with the probability `p`. `p` is a number, an array that broadcasts to `shape`, or a tensor of it."""
    if not isinstance(p, Tensor) and tensors_device(p):
        p = tensor(p, "f32")
    chances = p if isinstance(p, Tensor) else checks.array("p", p)
    sizes = chances.shape if shape is None else checked_shape(shape)
    if not isinstance(chances, Tensor):
        if not ((chances >= 0) & (chances <= 1)).all():
            raise ArgumentError(f"p must be from 0 to 1, got {p!r}")
        if not chances.ndim:
            return _draw("bernoulli", key, sizes, recorder, device, float(chances))
        try:
            chances = np.broadcast_to(chances, sizes)
        except ValueError:
            raise ArgumentError(f"p must broadcast to {sizes}, got shape {chances.shape}") from None

    def draw(active: CommandRecorder) -> Tensor:
        floats = as_floats("p", chances, active.device, sizes)
        return _noted(_record_draw(active, "bernoulli", key, sizes, operand=floats), key, p)

    return recording(recorder, device or device_of([key, p]), "bernoulli", draw)


def categorical(
    key: Operand, logits: Operand, *, recorder: CommandRecorder | None = None, device: Device | None = None
) -> Tensor:
    """i32 draws from the softmax over the last axis."""
    return recording(
        recorder,
        device or device_of([key, logits]),
        "categorical",
        lambda active: _noted(_record_categorical(active, key, logits), key, logits),
    )
