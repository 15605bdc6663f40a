"""A device that only counts, so that an estimate comes from the code that makes the real allocations."""

from collections.abc import Callable, Iterable, Sequence

from gpuffn.checks import Array
from gpuffn.runtime import budget
from gpuffn.runtime.adapter_info import AdapterInfo
from gpuffn.runtime.commands import Command
from gpuffn.runtime.completions import Milestone
from gpuffn.runtime.device import Device
from gpuffn.runtime.pass_counter import CommandBuffer, PassCounter
from gpuffn.runtime.storage import Storage
from gpuffn.runtime.work_queue import WorkQueue

_TYPICAL_LIMITS = {
    "max-buffer-size": 2**31 - 1,
    "max-storage-buffer-binding-size": 128 << 20,
    "max-compute-workgroups-per-dimension": 65535,
    "max-compute-workgroup-storage-size": 32 << 10,
}


class _NoQueue(WorkQueue):
    def gather(self, commands: Sequence[Command]) -> None:
        pass

    def send(self, commands: Sequence[Command]) -> int:
        return 0


class PlanningDevice(Device):
    """A device with the limits of `like`, or those of a typical GPU. It needs no adapter."""

    def __init__(self, like: Device | None = None) -> None:
        limits = like.limits if like else _TYPICAL_LIMITS
        info = AdapterInfo(
            name="plan",
            backend="none",
            kind="discrete",
            driver="",
            limits=limits,
            features=frozenset(),
            wgpu=None,
            webgpu="none",
        )
        super().__init__(info)
        if like:
            self.own_capabilities = like.capabilities._replace(subgroups=False)
            self.adapter_cache = like.adapter_cache

    def _work_queue(self) -> WorkQueue:
        return _NoQueue(self)

    def _pass_counter(self) -> PassCounter:
        return PassCounter(self.backend)

    def _work_budget(self) -> int:
        return budget.MOST

    @property
    def free_bytes(self) -> None:
        return None

    def upload(self, storage: Storage, offset: int, data: Array) -> None:
        self.transfers += 1

    def submit(self, command_buffers: Iterable[CommandBuffer], tasks: Iterable[Callable[[], object]] = ()) -> Milestone:
        return Milestone()
