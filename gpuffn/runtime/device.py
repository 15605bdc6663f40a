"""A device: its limits, its memory and its queue."""

import contextlib
import functools
import os
import re
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import wgpu

from gpuffn import checks
from gpuffn.checks import Array
from gpuffn.errors import ArgumentError, ArgumentTypeError, DeviceError, OutOfMemoryError
from gpuffn.runtime import budget, native
from gpuffn.runtime.adapter_cache import AdapterCache
from gpuffn.runtime.adapters import AdapterInfo, choose_adapter, default_adapters
from gpuffn.runtime.capabilities import Capabilities, assumed, detect
from gpuffn.runtime.completions import Completions, Milestone
from gpuffn.runtime.guard import Guard, is_loss, require_first_process
from gpuffn.runtime.host import free_host_bytes, spreading_llvmpipe_threads, total_host_bytes
from gpuffn.runtime.interrupts import keep_interrupts_in_finalizers
from gpuffn.runtime.watch import watch_device

Usage = wgpu.BufferUsage
STORAGE_USAGE: int = Usage.STORAGE | Usage.COPY_SRC | Usage.COPY_DST | Usage.INDIRECT
ALIGNMENT = 256
"""Of binding offsets. The spec's floor suits every adapter."""

_USED_FEATURES = frozenset({"subgroup", "timestamp-query"})
_FLUSH_BYTES = 32 << 20
_SPIN_SECONDS = 0.002  # a sleep may overshoot by a good part of this


class Storage:
    """A buffer that counts towards `Device.allocated_bytes` for as long as it is referenced."""

    __slots__ = ("__weakref__", "buffer", "nbytes")

    def __init__(self, buffer: Any, nbytes: int, ledger: dict[object, int]) -> None:
        self.buffer, self.nbytes = buffer, nbytes
        ledger[weakref.ref(self, ledger.pop)] = nbytes


class Device:
    """A connection to one adapter.

    `adapter` is an index into `adapters()` or part of a name; the default is `$GPUFFN_ADAPTER`, else the best.
    `limits` lowers limits, by wgpu-py's names. `features` lists the optional features to use; the default is
    those that gpuffn's kernels can profit from.
    """

    plans_only = False

    def __init__(
        self,
        adapter: int | str | AdapterInfo | None = None,
        *,
        limits: Mapping[str, int] | None = None,
        features: Iterable[str] | None = None,
    ) -> None:
        self.info = choose_adapter(adapter)
        self.limits = self.info.limits | _checked_limits(self.info, limits or {})
        self.features = _checked_features(self.info, features)
        self.can_be_lost = not self.info.is_software
        self.adapter_cache = AdapterCache(self.info, self.features)
        self.own_capabilities = detect(self.info, self.features, self.limits)
        self.checks_every_shader = os.environ.get("GPUFFN_CHECKED_SHADERS", "0") != "0"
        is_old_llvmpipe = self.info.name.startswith("llvmpipe") and re.search(r"Mesa 2[0-3]\.", self.info.driver)
        # Old lavapipe may recompile a shader for the values in its uniform buffer, at every dispatch.
        has_room = is_old_llvmpipe and self.limits["max-storage-buffers-per-shader-stage"] > 8
        self.params_space = "storage" if has_room else "uniform"
        self.lock, self.guard = threading.RLock(), Guard()
        self.completions = Completions()
        self.cache: dict[object, Any] = {}
        """Pipelines, layouts and probe results, which last as long as the device."""
        self._ledger: dict[object, int] = {}
        self._staged_bytes = self._unchecked_bytes = self._finished_submits = 0
        self.wgpu = self._connect()
        self.work_budget = self._work_budget()
        """The most multiply-adds in one submit."""

    def _connect(self) -> Any:
        is_llvmpipe = self.info.name.startswith("llvmpipe")
        require_first_process()
        native.report_losses()
        keep_interrupts_in_finalizers()
        try:
            with spreading_llvmpipe_threads() if is_llvmpipe else contextlib.nullcontext():
                connection = self.info.wgpu.request_device_sync(
                    required_features=sorted(self.features), required_limits=self.limits
                )
        except (wgpu.GPUError, RuntimeError) as error:
            # wgpu calls most of a driver's refusals a lost device, which would mislead: there never was one.
            reason = "the driver refused" if is_loss(error) else str(error)
            raise DeviceError(f"No device could be created on {self.info.name}: {reason}") from error
        self.guard.device = watch_device(connection)
        return connection

    def _work_budget(self) -> int:
        with self.lock, self.guard:
            return budget.work_budget(self.wgpu, self.adapter_cache)

    def __repr__(self) -> str:
        return f"Device({self.info.name!r})"

    @property
    def capabilities(self) -> Capabilities:
        """What ops choose their schedules by."""
        return assumed.get() or self.own_capabilities

    @property
    def allocated_bytes(self) -> int:
        """The memory that gpuffn holds on it now."""
        return sum(self._ledger.copy().values())

    @property
    def free_bytes(self) -> int | None:
        """How much more fits, where the memory is the host's. WebGPU does not tell, but other drivers report a failure."""
        if self.info.is_software:
            return free_host_bytes(self.allocated_bytes)
        return total_host_bytes() - self.allocated_bytes if self.info.backend == "Metal" else None

    @functools.cached_property
    def span_bytes(self) -> int:
        """The most bytes that can be bound from any offset of a buffer."""
        binding = min(self.limits["max-storage-buffer-binding-size"], self.limits["max-buffer-size"], 1 << 31)
        return binding // 16 * 16 - ALIGNMENT

    def allocate(self, nbytes: int, usage: int = STORAGE_USAGE) -> Storage:
        """Zeroed memory, rounded up to 16 bytes and never empty."""
        size = storage_size(nbytes)
        if size > self.limits["max-buffer-size"]:
            raise OutOfMemoryError(
                f"A buffer of {size:,} bytes is over this device's limit of {self.limits['max-buffer-size']:,}"
            )
        self._unchecked_bytes += size
        if self._unchecked_bytes >= _FLUSH_BYTES:  # a software driver takes any amount, and crashes when it is touched
            if (free := self.free_bytes) is not None and size > free:
                raise OutOfMemoryError(
                    f"{size:,} more bytes do not fit on {self.info.name}, which has room for {free:,}"
                )
            self._unchecked_bytes = 0
        with self.lock, self.guard:
            return Storage(self.wgpu.create_buffer(size=size, usage=usage), size, self._ledger)

    def upload(self, storage: Storage, offset: int, data: Array) -> None:
        """Write contiguous bytes, a multiple of 4, ahead of the next submit."""
        for start in range(0, len(data), _FLUSH_BYTES):
            piece = data[start : start + _FLUSH_BYTES]
            with self.lock, self.guard:
                self.wgpu.queue.write_buffer(storage.buffer, offset + start, piece)
                self._staged_bytes += len(piece)
                # wgpu holds a second copy of everything written until a submit has finished with it.
                if self._staged_bytes >= _FLUSH_BYTES:
                    self.submit([self.wgpu.create_command_encoder().finish()])
                    self.wait(self.milestone(), run_tasks=False)

    def submit(self, command_buffers: Iterable[Any], tasks: Iterable[Callable[[], object]] = ()) -> Milestone:
        with self.lock, self.guard:
            for command_buffer in command_buffers:
                self._require_live()
                self.wgpu.queue.submit([command_buffer])
                self._staged_bytes = 0
            return self.completions.add(tasks)

    def milestone(self) -> Milestone:
        """All that has been submitted so far."""
        with self.lock, self.guard:
            milestone = self.completions.close(self.wgpu.queue.submits)
            if self.can_be_lost:
                self.wgpu.signals = [
                    *(each for each in self.wgpu.signals if not each.statuses),
                    done := native.WorkDone(),
                ]
                done.follow(self.wgpu.queue)
                milestone.statuses = done.statuses
            return milestone

    def _require_live(self) -> None:
        native.look_for_loss(self.wgpu)
        self.guard.require_live()

    def _poll(self, statuses: list[int]) -> None:
        """A GPU is reset while it works, and wgpu's own wait would then abort the process."""
        start = time.perf_counter()
        while not statuses:
            waited = time.perf_counter() - start
            time.sleep(0 if waited < _SPIN_SECONDS else min(waited / 64, 0.01))
            with self.lock:
                self._require_live()

    def synchronize(self) -> None:
        """Wait for everything that has been submitted, and run its completion tasks."""
        self.wait(self.milestone())

    async def synchronize_async(self) -> None:
        """`synchronize`, for `await`."""
        await self.wait_async(self.milestone())

    def wait(self, milestone: Milestone, run_tasks: bool = True) -> None:
        """A submit at a time, so that Ctrl-C is heard between them, and without the lock."""
        with self.guard:
            if milestone.statuses is not None:
                self._poll(milestone.statuses)
            while (number := self._finished_submits + 1) <= milestone.submits:
                if number < milestone.submits and native.is_idle(self.wgpu):
                    number = milestone.submits
                native.wait_for(self.wgpu, number)
                self._finished_submits = number
        if run_tasks:
            self.completions.reach(milestone)

    async def wait_async(self, milestone: Milestone) -> None:
        with self.lock, self.guard:
            self._require_live()
            promise = self.wgpu.queue.on_submitted_work_done_async()
        await native.let_other_tasks_run()  # the work may be done already, and the promise would then not yield
        try:
            await promise
        except RuntimeError as error:
            raise DeviceError(f"The device did not finish the work: {error}") from error
        self.wait(milestone)

    def read(self, staging: Storage) -> memoryview:
        """The bytes of a buffer for mapping that no unfinished work uses."""
        with self.lock, self.guard:
            data: memoryview = self.wgpu.mapper.read(self.wgpu, staging.buffer)
        return data


def storage_size(nbytes: int) -> int:
    return max(16, -(-nbytes // 16) * 16)


def _checked_limits(info: AdapterInfo, limits: Mapping[str, int]) -> dict[str, int]:
    if not isinstance(limits, Mapping):
        raise ArgumentTypeError(f"limits must be a mapping from names to integers, got {limits!r}")
    checked = {}
    for given, value in limits.items():
        name = checks.choice("each name in limits", str(given).replace("_", "-"), info.limits)
        if name.startswith("min-"):  # an alignment is the stricter the larger it is
            checked[name] = checks.integer(f"limits[{name!r}]", value, info.limits[name], ALIGNMENT)
        else:
            least = 4 * ALIGNMENT if name in ("max-storage-buffer-binding-size", "max-buffer-size") else 0
            checked[name] = checks.integer(f"limits[{name!r}]", value, least, info.limits[name])
    return checked


def _checked_features(info: AdapterInfo, features: Iterable[str] | None) -> frozenset[str]:
    if features is None:
        return _USED_FEATURES & info.features
    if isinstance(features, str) or not isinstance(features, Iterable):
        raise ArgumentTypeError(f"features must be a list of names, got {features!r}")
    wanted = frozenset(features)
    if missing := wanted - info.features:
        raise ArgumentError(f"features must be among {sorted(info.features)} on {info.name}, got {sorted(missing)}")
    return wanted


_default: Device | None = None
_default_lock = threading.Lock()


def _open_each(infos: Iterable[AdapterInfo], failures: list[DeviceError]) -> Iterator[Device]:
    for info in infos:
        try:
            yield Device(info)
        except DeviceError as error:
            failures.append(error)


def default_device() -> Device:
    """The device of calls that name none, made on first use and again after it is lost."""
    global _default
    with _default_lock:
        if _default is None or _default.guard.is_lost:
            failures: list[DeviceError] = []
            if (device := next(_open_each(default_adapters(), failures), None)) is None:
                raise failures[0]
            if failures:
                warnings.warn(f"{failures[0]}. The default device is {device.info.name}.", stacklevel=2)
            _default = device
        return _default


def default_and_later_devices() -> Iterator[Device]:
    yield (first := default_device())
    infos = default_adapters()
    yield from _open_each(infos[infos.index(first.info) + 1 :] if first.info in infos else [], [])


def set_default_device(device: Device) -> None:
    global _default
    with _default_lock:
        _default = device


def resolve_device(device: Device | None) -> Device:
    if device is None:
        return default_device()
    if not isinstance(device, Device):
        raise ArgumentTypeError(f"device must be a Device or None, got {device!r}")
    return device
