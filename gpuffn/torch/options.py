"""The options of `torch.compile`."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

from gpuffn import checks
from gpuffn.errors import ArgumentError
from gpuffn.formats import convert
from gpuffn.kernels.problem import PRECISIONS
from gpuffn.runtime.device import Device, default_device


class Options(NamedTuple):
    device: Device
    quantize: str | None
    precision: str


@functools.cache
def _device_of(adapter: int | str) -> Device:
    """All the graphs of a model must be on one device, to share its weights."""
    return Device(adapter)


def read_options(given: Mapping[str, Any]) -> Options:
    if unknown := sorted(given.keys() - set(Options._fields)):
        raise ArgumentError(f"options must be among {', '.join(Options._fields)}, got {', '.join(unknown)}")
    device = given.get("device")
    if not isinstance(device, Device):
        device = default_device() if device is None else _device_of(device)
    quantize = given.get("quantize")
    return Options(
        device=device,
        quantize=None if quantize is None else convert.encoder(quantize, "quantize").name,
        precision=checks.choice("precision", given.get("precision", "exact"), PRECISIONS),
    )
