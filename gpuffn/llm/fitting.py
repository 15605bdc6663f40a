"""Finding how much of a GPU a model may have, and loading it again with less where the driver refuses."""

import gc
from collections.abc import Callable, Sequence
from typing import TypeVar

from gpuffn import checks
from gpuffn.errors import OutOfMemoryError
from gpuffn.llm.dry_run import readable
from gpuffn.llm.memory_limit import Companion
from gpuffn.llm.plan import BasePlan
from gpuffn.progress import standard_error
from gpuffn.runtime.adapter_info import AdapterInfo
from gpuffn.runtime.adapters import free_gpu_bytes, stand_in_for_dawn
from gpuffn.runtime.device import Device
from gpuffn.runtime.host import free_host_bytes

T = TypeVar("T")
_LEAST_DOUBTFUL_BYTES = 1 << 30  # A smaller model does not repay the time that asking the driver takes.
_MOST_REFUSALS = 3


class _NeedsStandInError(Exception):
    def __init__(self, adapter: AdapterInfo) -> None:
        self.adapter = adapter


def _why_nothing_moves(device: Device) -> str:
    name = device.info.name
    if not device.info.may_use_host_memory:
        return f"{name} shares the host's memory, so moving weights there gains nothing."
    if device.info.webgpu == "dawn":
        return f"Dawn cannot put weights in host memory on {name}. Set GPUFFN_WEBGPU=wgpu, or pass webgpu='wgpu'."
    return f"Weights in host memory need the feature {device.backend.host_feature!r}, which {device} does not have."


def _free_bytes(device: Device) -> int | None:
    if device.info.kind not in ("discrete", "integrated"):
        return None
    device.spares.release_all()
    device.wait(device.milestone(), run_tasks=False)  # A buffer is freed only once the work that uses it is done.
    return free_gpu_bytes(device.info)


def usable_bytes(device: Device) -> int | None:
    """How much more the device has room for, where that can be known. Most kinds of GPU share the host's memory."""
    return _free_bytes(device) if device.info.kind == "discrete" else free_host_bytes(0)


class Fitting:
    """One call of `load`, with its `gpu_memory` and its `device`."""

    def __init__(self, gpu_memory: int | float | str | None, device: Device | None) -> None:
        self._limit = None if gpu_memory is None else checks.byte_count("gpu_memory", gpu_memory)
        self._given_device = device
        self._device: Device | None = None
        """The one that the latest plan is for."""
        self._held_before = 0

    def fit(self, plan: BasePlan, device: Device, context: int | None, companions: Sequence[Companion]) -> int:
        """Move the plan's weights that must move, and return the model's context."""
        self._device = device
        self._held_before = device.allocated_bytes
        device.refused_at = None
        if self._limit is not None:
            return self._within(self._limit, plan, device, context, companions)
        whole = plan.checked_context(context)
        needed = plan.least(whole, context is not None).total
        if needed < _LEAST_DOUBTFUL_BYTES:
            return whole
        needed += sum(sum(other.weight_buffers(other.moved)) for other, _ in companions)
        free = _free_bytes(device)
        if free is None or needed <= free:
            return whole
        if not device.info.may_use_host_memory:  # Its driver may count only the memory that is set aside for it.
            return self._within(free + free_host_bytes(0), plan, device, context, companions)
        try:
            return self._within(free, plan, device, context, companions)
        except OutOfMemoryError:
            return whole  # The driver has the last word, since it may yet take memory from other programs.

    def _within(
        self, nbytes: int, plan: BasePlan, device: Device, context: int | None, companions: Sequence[Companion]
    ) -> int:
        try:
            return plan.keep_within(nbytes, context, companions=companions, may_move=device.has_host_buffers)
        except OutOfMemoryError as error:
            if device.has_host_buffers:
                raise
            may_reopen = self._given_device is None and device.info.may_use_host_memory
            if may_reopen and (stand_in := stand_in_for_dawn(device.info)):
                raise _NeedsStandInError(stand_in) from None
            raise OutOfMemoryError(f"{error} {_why_nothing_moves(device)}") from None

    def _lower_limit(self) -> bool:
        """After a refusal, the limit is what the GPU held then. Returns whether another attempt may succeed."""
        device = self._device
        if not device or device.refused_at is None or device.info.kind != "discrete":
            return False
        self._limit = max(1, device.refused_at - self._held_before)
        return True

    def run(self, load: Callable[[Device | None], T]) -> T:
        """Call `load` until the model fits. `load` calls `fit`, and allocates all the weights before it reads any."""
        device = self._given_device
        refusals = 0
        while True:
            try:
                return load(device)
            except _NeedsStandInError as error:
                device = Device(error.adapter)
            except OutOfMemoryError:
                refusals += 1
                if refusals > _MOST_REFUSALS or not self._lower_limit():
                    raise
            gc.collect()  # The frames of the failed attempt hold its buffers.


def report_split(plan: BasePlan, context: int, asked: int | None) -> None:
    """Say what a limit has changed. It slows the model down, so this is said even with no progress bar."""
    name = plan.checkpoint.name
    if plan.moved:
        estimate = plan.estimate(context)
        print(
            f"{name}: {readable(estimate.host)} of its {readable(plan.weights)} of weights are in host memory, "
            f"and each token reads {readable(estimate.bus_per_token)} of those over the bus.",
            file=standard_error(),
        )
    if context < plan.checked_context(asked):
        print(f"{name}: the context is {context:,} tokens. Ask for more with `context`.", file=standard_error())
