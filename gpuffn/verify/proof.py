"""A model runs no shader on an adapter before that shader has given a known answer there."""

import contextlib
import functools
import hashlib
import os
import warnings
from collections.abc import Callable, Iterable
from typing import TypeVar

from gpuffn.errors import DeviceError, FileError, ShaderError
from gpuffn.runtime.capabilities import Assuming, Capabilities
from gpuffn.runtime.device import Device, default_and_later_devices, resolve_device, set_default_device
from gpuffn.runtime.paths import SHADERS
from gpuffn.verify.case import WrongResultError
from gpuffn.verify.uses import Use

T = TypeVar("T")


class UnprovenError(DeviceError):
    """No schedule of some op gives the right answer on an adapter."""


@functools.cache
def _shaders_digest() -> str:
    """Users change the shaders, and a verdict on the old text says nothing of the new."""
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(SHADERS.rglob("*.wgsl")))).hexdigest()


def _fault(device: Device, use: Use) -> str:
    """What is wrong with `use` under the present capabilities, or nothing. The answer is remembered."""
    known = device.adapter_cache.read("checks")
    if known.get("shaders") != _shaders_digest():
        known = {"shaders": _shaders_digest()}
    key = f"{use.describe(device)}; {device.capabilities}{'; checked' * device.checks_every_shader}"
    if isinstance(fault := known.get(key), str):
        return fault
    try:
        use.check(device)
        fault = ""
    except (WrongResultError, ShaderError) as error:
        fault = str(error)
    with contextlib.suppress(FileError):
        device.adapter_cache.write("checks", {**known, key: fault})
    return fault


def _first_right(device: Device, use: Use) -> Capabilities:
    own, faults = device.own_capabilities, []
    is_software = own.family == "software"
    for capabilities in (own, own.plainest(is_software), own.plainest(not is_software)):
        with Assuming(capabilities):
            if fault := _fault(device, use):
                faults.append(f"{use.describe(device)}: {fault}")
                continue
        if faults:
            warnings.warn(f"A slower schedule is used on {device.info.name}, because of {faults[0]}", stacklevel=1)
        return capabilities
    raise UnprovenError(
        f"{device.info.name} cannot be trusted: no schedule passed the check of {faults[0]}. Run gpuffn doctor for a "
        f"report. To check again, delete {device.adapter_cache.path('checks')}."
    )


def _proven_capabilities(device: Device, use: Use) -> Capabilities:
    proven: dict[Use, Capabilities] = device.cache.setdefault(("uses", device.own_capabilities), {})
    if (capabilities := proven.get(use)) is None:
        is_exempt = device.plans_only or os.environ.get("GPUFFN_VERIFY") == "0"
        capabilities = proven[use] = device.own_capabilities if is_exempt else _first_right(device, use)
    return capabilities


def proven(device: Device, use: Use) -> contextlib.AbstractContextManager[None]:
    """A block in which the op of `use` takes the best schedule that is right on `device`."""
    return Assuming(_proven_capabilities(device, use))


def prove(device: Device, uses: Iterable[Use]) -> None:
    for use in uses:
        _proven_capabilities(device, use)


def uses_on(device: Device) -> list[Use]:
    """All that models have made of `device`."""
    return list(device.cache.get(("uses", device.own_capabilities), ()))


def on_a_sound_device(device: Device | None, prepare: Callable[[Device], T]) -> tuple[Device, T]:
    """`prepare` on `device`. With none, on the default, or else on the first adapter after it that can be trusted."""
    failures: list[UnprovenError] = []
    for each in default_and_later_devices() if device is None else [resolve_device(device)]:
        try:
            result = prepare(each)
        except UnprovenError as error:
            failures.append(error)
            continue
        if failures:
            set_default_device(each)
            warnings.warn(f"{failures[0]} The default device is now {each.info.name}.", stacklevel=3)
        return each, result
    raise failures[0]
