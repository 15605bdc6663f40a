"""An op runs no shader on an adapter before that shader has given a known answer there."""

import contextlib
import contextvars
import functools
import hashlib
import os
import warnings
from collections.abc import Callable, Iterable
from typing import ParamSpec, TypeVar

from gpuffn.errors import DeviceError, FileError, ShaderError
from gpuffn.runtime.capabilities import Assuming, Capabilities
from gpuffn.runtime.device import Device, default_and_later_devices, resolve_device, set_default_device
from gpuffn.runtime.op import Record
from gpuffn.runtime.paths import SHADERS
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tracing import traced
from gpuffn.verify.case import WrongResultError
from gpuffn.verify.use import Use

P = ParamSpec("P")
T = TypeVar("T")
_MOST_USES = 4096  # that a device remembers. Each new shape is a new use, though seldom a new verdict.
_is_checking = contextvars.ContextVar("is_checking", default=False)


class UnprovenError(DeviceError):
    """No schedule of some op gives the right answer on an adapter."""


@functools.cache
def _shaders_digest() -> str:
    """Users change the shaders, and a verdict on the old text says nothing of the new."""
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(SHADERS.rglob("*.wgsl")))).hexdigest()


def as_a_check(device: Device, work: Callable[[], T]) -> T:
    """Call `work` with none of the caller's open recorder, tape and stage. Only its capabilities carry over.

    The ops that it calls prove nothing, so no plainer schedule can hide a wrong one.
    """
    capabilities = device.capabilities

    def check() -> T:
        _is_checking.set(True)
        with Assuming(capabilities):
            return work()

    return contextvars.Context().run(check)


def _fault(device: Device, use: Use) -> str:
    """What is wrong with `use` under the present capabilities, or nothing. The answer is remembered."""
    known = device.adapter_cache.read("checks")
    if known.get("shaders") != _shaders_digest():
        known = {"shaders": _shaders_digest()}
    key = f"{use.describe(device)}; {device.capabilities}"
    if device.checks_every_shader:
        key += "; checked"
    fault = known.get(key)
    if isinstance(fault, str):
        return fault
    try:
        as_a_check(device, lambda: use.check(device))
        fault = ""
    except (WrongResultError, ShaderError) as error:
        fault = str(error)
    with contextlib.suppress(FileError):
        device.adapter_cache.write("checks", {**known, key: fault})
    return fault


def _first_right(device: Device, use: Use) -> Capabilities:
    """The present capabilities if `use` passes under them, or else the first plainer ones under which it does."""
    own = device.capabilities
    faults = []
    is_software = own.family == "software"
    for capabilities in (own, own.plainest(is_software), own.plainest(not is_software)):
        with Assuming(capabilities):
            fault = _fault(device, use)
            if fault:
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
    present = device.capabilities
    if _is_checking.get():
        return present
    known: dict[Use, Capabilities] = device.cache.setdefault(("uses", present), {})
    capabilities = known.get(use)
    if capabilities is None:
        is_exempt = not device.backend.runs_shaders or os.environ.get("GPUFFN_VERIFY") == "0"
        capabilities = present if is_exempt else _first_right(device, use)
        if len(known) >= _MOST_USES:
            known.clear()
        known[use] = capabilities
    return capabilities


def proven(device: Device, use: Use) -> contextlib.AbstractContextManager[None]:
    """A block in which the op of `use` takes the best schedule that is right on `device`. Such blocks may nest."""
    return Assuming(_proven_capabilities(device, use))


def proving(launcher: Record[P, T], use: Use | Callable[..., Use]) -> Record[P, T]:
    """`launcher` under the proof of `use`, which may be a function of the arguments after the recorder.

    The proof is inside the trace, so a call that repeats pays nothing for it.
    """
    untraced: Record[P, T] = getattr(launcher, "__wrapped__", launcher)

    @functools.wraps(untraced)
    def record(recorder: CommandRecorder, /, *args: P.args, **kwargs: P.kwargs) -> T:
        with proven(recorder.device, use if isinstance(use, Use) else use(*args, **kwargs)):
            return untraced(recorder, *args, **kwargs)

    return traced(record)


def prove(device: Device, uses: Iterable[Use]) -> None:
    """Check these now, or raise `UnprovenError`."""
    for use in uses:
        _proven_capabilities(device, use)


def uses_on(device: Device) -> list[Use]:
    """The uses that ops have lately made of `device`."""
    return list(device.cache.get(("uses", device.capabilities), ()))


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
