"""Threefry-2x32-20, and draws from its streams."""

import math

import numpy as np
from numpy.typing import ArrayLike

from gpuffn import checks
from gpuffn.checks import Array
from gpuffn.errors import ArgumentError
from gpuffn.kernels.flat import record_flat
from gpuffn.kernels.operands import MAX_CLASSES, Operand, as_rows
from gpuffn.kernels.reduce import record_noisy_argmax
from gpuffn.runtime.bindings import Read, Write
from gpuffn.runtime.device import Device
from gpuffn.runtime.kernel import builtin
from gpuffn.runtime.op import op
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import Tensor, as_tensor, convert
from gpuffn.runtime.tracing import traced

MAX_ELEMENTS = 2**32 - 1

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_WORDS = Read("u32")
THREEFRY = builtin(
    "random/threefry.wgsl",
    {"key": _WORDS, "counter0": _WORDS, "counter1": _WORDS, "output0": Write("u32"), "output1": Write("u32")},
    {"count": "u32"},
)
DRAW = builtin(
    "random/draw.wgsl",
    {
        "key": _WORDS,
        "operand": Read("float", optional=True),
        "words": Write("u32", optional=True),
        "floats": Write(optional=True),
    },
    {"count": "u32", "first": "u32", "layer": "u32", "a": "f32", "b": "f32"},
)


def key_words(seed: int) -> Array:
    return np.array(divmod(seed % 2**64, 2**32), np.uint32)


def derive_on_host(key: ArrayLike, counters: Array) -> Array:
    """Threefry of (0, counter) on the host, since keys are made one or two at a time and are wanted there."""
    words = convert("key", key, "u32")
    checks.same_shape("key", words.shape, (2,))
    schedule = [*words, words[0] ^ words[1] ^ np.uint32(0x1BD11BDA)]
    first, second = np.full_like(counters, schedule[0]), counters + schedule[1]
    for group in range(1, 6):
        for rotation in _ROTATIONS[(group - 1) % 2]:
            first = first + second
            second = (second << rotation | second >> (32 - rotation)) ^ first
        first, second = first + schedule[group % 3], second + schedule[(group + 1) % 3] + np.uint32(group)
    return np.stack([first, second], axis=-1)


def as_key(key: object, device: Device) -> Tensor:
    tensor = as_tensor("key", key, device, "u32")
    checks.same_shape("key", tensor.shape, (2,))
    return tensor


def checked_shape(shape: object) -> tuple[int, ...]:
    sizes = checks.shape("shape", shape)
    if math.prod(sizes) > MAX_ELEMENTS:
        raise ArgumentError(f"shape must have at most 2³² − 1 elements, the length of a key's stream, got {sizes}")
    return sizes


@op
def record_threefry2x32(
    recorder: CommandRecorder, key: Operand, counter0: Operand, counter1: Operand
) -> tuple[Tensor, Tensor]:
    """The two words of Threefry-2x32-20 for each pair of counters."""
    first, second = (
        as_tensor("counter0", counter0, recorder.device, "u32"),
        as_tensor("counter1", counter1, recorder.device, "u32"),
    )
    checks.same_shape("counter1", second.shape, first.shape)
    outputs = recorder.empty(first.shape, "u32"), recorder.empty(first.shape, "u32")
    tensors = {"counter0": first, "counter1": second, "output0": outputs[0], "output1": outputs[1]}
    record_flat(recorder, THREEFRY, tensors, key=as_key(key, recorder.device))
    return outputs


@traced
def record_draw(
    recorder: CommandRecorder,
    kind: str,
    key: Operand,
    shape: object,
    a: float = 0.0,
    b: float = 0.0,
    operand: Tensor | None = None,
    layer: int = 0,
) -> Tensor:
    """See shaders/random/draw.wgsl for each kind's `a` and `b`."""
    dtype = {"bits": "u32", "bernoulli": "bool"}.get(kind, "f32")
    stream, output = as_key(key, recorder.device), recorder.empty(checked_shape(shape), dtype)
    tensors = {"floats" if dtype == "f32" else "words": output, "operand": operand}
    record_flat(recorder, DRAW, tensors, label=kind, template={"kind": kind}, key=stream, layer=layer, a=a, b=b)
    return output


def record_dropout(recorder: CommandRecorder, input: Tensor, key: Tensor, layer: int, rate: float) -> Tensor:
    """input · bernoulli(fold_in(key, layer), 1 − rate) / (1 − rate). It is its own backward pass."""
    kept = 1 - rate
    return record_draw(recorder, "dropout", key, input.shape, kept, 1 / kept if kept else 0.0, input, layer)


def record_categorical(recorder: CommandRecorder, key: Operand, logits: Operand) -> Tensor:
    """A draw from the softmax of each row: the index of the largest logit plus Gumbel noise."""
    logits, _, _ = as_rows("logits", logits, recorder.device, MAX_CLASSES)
    stream = as_key(key, recorder.device)
    return record_noisy_argmax(recorder, logits, stream).span(0, *checked_shape(logits.shape)[:-1])
