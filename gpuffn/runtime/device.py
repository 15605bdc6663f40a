"""A device: its limits, its memory and its queue."""

import functools
import importlib
import itertools
import os
import re
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from gpuffn import checks
from gpuffn.checks import Array
from gpuffn.errors import ArgumentError, ArgumentTypeError, DeviceError, OutOfMemoryError
from gpuffn.runtime import budget
from gpuffn.runtime.adapter_cache import AdapterCache, cache_folder
from gpuffn.runtime.adapter_info import AdapterInfo
from gpuffn.runtime.adapters import choose_adapter, default_adapters
from gpuffn.runtime.backends import BACKENDS
from gpuffn.runtime.backends.dawn import MATRIX_FEATURES
from gpuffn.runtime.capabilities import Capabilities, assumed, detect
from gpuffn.runtime.completions import Completions, Milestone
from gpuffn.runtime.guard import Guard
from gpuffn.runtime.host import free_host_bytes, total_host_bytes
from gpuffn.runtime.known_calls import KnownCalls
from gpuffn.runtime.pass_counter import CommandBuffer, Encode, PassCounter
from gpuffn.runtime.spares import Spares
from gpuffn.runtime.storage import ALIGNMENT as ALIGNMENT
from gpuffn.runtime.storage import Ledger, Storage, storage_size
from gpuffn.runtime.usage import STORAGE_USAGE
from gpuffn.runtime.work_queue import WorkQueue

_USED_FEATURES = frozenset({"subgroup", "timestamp-query"})
_FLUSH_BYTES = 32 << 20


class Device:
    """A connection to one adapter.

    `adapter` is an index into `adapters()` or part of a name; the default is `$GPUFFN_ADAPTER`, else the best.
    `limits` lowers limits, by wgpu-py's names. `features` lists the optional features to use; the default is
    those that gpuffn's kernels can profit from. `webgpu` is "wgpu" or "dawn"; the default is `$GPUFFN_WEBGPU`, else Dawn
    where that is installed and reaches the adapter's matrix units.
    """

    def __init__(
        self,
        adapter: int | str | AdapterInfo | None = None,
        *,
        limits: Mapping[str, int] | None = None,
        features: Iterable[str] | None = None,
        webgpu: str | None = None,
    ) -> None:
        self.info = choose_adapter(adapter, webgpu)
        self.limits = self.info.limits | _checked_limits(self.info, limits or {})
        self.features = _checked_features(self.info, features)
        self.backend = BACKENDS[self.info.webgpu](self.info, self.features, self.limits, cache_folder() / "pipelines")
        self.wgpu = self.backend.gpu
        implementation = f"{self.info.webgpu} {self.backend.api.__version__}"
        # Where a buffer lies changes no check and no tuning.
        self.adapter_cache = AdapterCache(self.info, self.features - {self.backend.host_feature}, implementation)
        self.own_capabilities = detect(self.info, self.features, self.limits)
        self.checks_every_shader = os.environ.get("GPUFFN_CHECKED_SHADERS", "0") != "0"
        self.params_space = _params_space(self.info, self.limits)
        self.lock = threading.RLock()
        self.wgpu.lock = self.lock
        self.guard = Guard(self.backend)
        self.completions = Completions()
        self.cache: dict[object, Any] = {}
        """Pipelines, layouts and probe results, which last as long as the device."""
        self.known_calls = KnownCalls()
        self.transfers = 0
        """Counts the uploads, reads and submits of recordings, which tells whether a call made any."""
        self._ledger: Ledger = {}
        self._host_ledger: Ledger = {}
        self.refused_at: int | None = None
        """What `allocated_bytes` was when the GPU last had no room for a buffer."""
        self.spares = Spares(self._ledger)
        self.staged_bytes = 0
        """The bytes of the uploads that wait for the next submit."""
        self._unchecked_bytes = 0
        with self.lock, self.guard:
            self.queue = self._work_queue()
        self.pass_counter = self._pass_counter()
        self.work_budget = self._work_budget()
        """The most multiply-adds in one submit."""

    def _work_queue(self) -> WorkQueue:
        return WorkQueue(self)

    def _pass_counter(self) -> PassCounter:
        with self.lock, self.guard:
            counter = PassCounter(self.backend)
            if counter.probe(self.require_live):
                return counter
        if os.environ.get("GPUFFN_VERIFY") != "0":
            raise DeviceError(f"{self.info.name} cannot be trusted: it accepted a shader and did not run it")
        counter.is_checked = False  # real drivers are tested and timed over a mock GPU, which computes nothing
        return counter

    def _work_budget(self) -> int:
        with self.lock, self.guard:
            return budget.work_budget(
                self.adapter_cache, lambda: budget.multiply_add_rate(self.backend, self.require_live)
            )

    def __repr__(self) -> str:
        return f"Device({self.info.name!r})"

    @property
    def capabilities(self) -> Capabilities:
        """What ops choose their schedules by."""
        return assumed.get() or self.own_capabilities

    @property
    def allocated_bytes(self) -> int:
        """The memory that tensors, weights and graphs hold on it now."""
        return sum(self._ledger.copy().values())

    @property
    def host_bytes(self) -> int:
        """The host's memory that its weights hold now. It is not part of `allocated_bytes`."""
        return sum(self._host_ledger.copy().values())

    @property
    def has_host_buffers(self) -> bool:
        """Whether weights can lie in the host's memory."""
        return self.info.may_use_host_memory and self.backend.host_feature in self.features

    @property
    def free_bytes(self) -> int | None:
        """How much more fits, where the memory is the host's. WebGPU does not tell, but other drivers report a failure."""
        if self.info.is_software:
            return free_host_bytes(self.allocated_bytes + self.host_bytes) + self.spares.nbytes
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
        self.spares.make_room(size)
        try:
            return self._new_storage(size, usage)
        except OutOfMemoryError:
            self.spares.release_all()
            self.wait(self.milestone(), run_tasks=False)  # A buffer is freed only once the work that uses it is done.
        try:
            return self._new_storage(size, usage)
        except OutOfMemoryError:
            self.refused_at = self.allocated_bytes
            raise

    def allocate_on_host(self, nbytes: int) -> Storage:
        """Zeroed memory of the host's, which shaders read over the bus. It must fit one binding."""
        size = storage_size(nbytes)
        with self.lock, self.guard:
            return Storage(self.backend.host_buffer(size), size, self._host_ledger, on_host=True)

    def take(self, nbytes: int) -> Storage:
        """Memory whose first `nbytes` are arbitrary. It may become a spare."""
        if storage := self.spares.take(nbytes):
            return storage
        storage = self.allocate(nbytes)
        storage.filled_bytes = nbytes
        return storage

    def _new_storage(self, size: int, usage: int) -> Storage:
        self._unchecked_bytes += size
        if self._unchecked_bytes >= _FLUSH_BYTES:  # a software driver takes any amount, and crashes when it is touched
            free = self.free_bytes
            if free is not None and size > free - self.spares.nbytes:
                raise OutOfMemoryError(
                    f"{size:,} more bytes do not fit on {self.info.name}, which has room for {free:,}"
                )
            self._unchecked_bytes = 0
        with self.lock, self.guard:
            return Storage(self.wgpu.create_buffer(size=size, usage=usage), size, self._ledger)

    def upload(self, storage: Storage, offset: int, data: Array) -> None:
        """Write contiguous bytes, a multiple of 4, after all the work so far."""
        self.transfers += 1
        for start in range(0, len(data), _FLUSH_BYTES):
            piece = data[start : start + _FLUSH_BYTES]
            with self.lock, self.guard:
                self.queue.flush()
                self.backend.write(storage.buffer, offset + start, piece)
                self.staged_bytes += len(piece)
                # wgpu holds a second copy of everything written until a submit has finished with it.
                if self.staged_bytes >= _FLUSH_BYTES:
                    self.submit_commands()
                    self.wait(self.milestone(), run_tasks=False)

    def submit(self, command_buffers: Iterable[CommandBuffer], tasks: Iterable[Callable[[], object]] = ()) -> Milestone:
        with self.lock, self.guard:
            self.transfers += 1
            self.queue.flush()
            for command_buffer in command_buffers:
                self.submit_one(command_buffer)
            return self.completions.add(tasks)

    def submit_one(self, command_buffer: CommandBuffer) -> None:
        """Submit one command buffer. Call this with the lock held, and within the guard."""
        self.require_live()
        self.pass_counter.submit(command_buffer, has_uploads=self.staged_bytes > 0)
        self.staged_bytes = 0

    def submit_commands(self, encode: Encode | None = None) -> None:
        """Submit the pending uploads, and then what `encode` adds to an encoder."""
        with self.lock, self.guard:
            self.submit([self.pass_counter.finish(self.wgpu.create_command_encoder(), then=encode)])

    def milestone(self) -> Milestone:
        """A milestone for all the work that has been submitted so far."""
        with self.lock, self.guard:
            self.queue.flush()
            return self.completions.close(self.backend.fence())

    def require_live(self) -> None:
        with self.lock:
            self.backend.look_for_loss()
            self.guard.require_live()

    def synchronize(self) -> None:
        """Wait for everything that has been submitted, and run its completion tasks."""
        self.wait(self.milestone())

    async def synchronize_async(self) -> None:
        """`synchronize`, for `await`."""
        await self.wait_async(self.milestone())

    def wait(self, milestone: Milestone, run_tasks: bool = True) -> None:
        """Wait for a milestone. The lock is not held meanwhile, so that other threads can submit."""
        with self.guard:
            self.backend.wait(milestone.fence, self.require_live)
        if run_tasks:
            self.completions.reach(milestone)

    async def wait_async(self, milestone: Milestone) -> None:
        with self.lock, self.guard:
            self.require_live()
            promise = self.wgpu.queue.on_submitted_work_done_async()
        # The work may be done already, and the promise would then not yield. This sleep suits both asyncio and trio.
        async_helpers = importlib.import_module("._async", self.backend.api.__name__)
        await async_helpers.async_sleep(0)
        try:
            await promise
        except RuntimeError as error:
            raise DeviceError(f"The device did not finish the work: {error}") from error
        self.wait(milestone)

    def read(self, staging: Storage) -> memoryview:
        """The bytes of a buffer for mapping that no unfinished work uses."""
        with self.lock, self.guard:
            return self.backend.read(staging.buffer)


def _params_space(info: AdapterInfo, limits: Mapping[str, int]) -> str:
    """WGSL's address space for parameters. Old lavapipe may recompile a shader for the values in a uniform buffer."""
    is_old_lavapipe = info.name.startswith("llvmpipe") and re.search(r"Mesa 2[0-3]\.", info.driver)
    if is_old_lavapipe and limits["max-storage-buffers-per-shader-stage"] > 8:
        return "storage"
    return "uniform"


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
        offered = _USED_FEATURES & info.features
        if info.may_use_host_memory:
            offered |= {BACKENDS[info.webgpu].host_feature} & info.features
        return offered | MATRIX_FEATURES if info.matrix_units else offered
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
            device = next(_open_each(default_adapters(), failures), None)
            if device is None:
                raise failures[0]
            if failures:
                warnings.warn(f"{failures[0]}. The default device is {device.info.name}.", stacklevel=2)
            _default = device
        return _default


def default_and_later_devices() -> Iterator[Device]:
    """The default device, and then a device on each later adapter that could serve as the default."""
    first = default_device()
    yield first
    from_first = itertools.dropwhile(lambda info: info != first.info, default_adapters())
    yield from _open_each(itertools.islice(from_first, 1, None), [])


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
