import numpy as np
import pytest

from gpuffn.runtime import binding_layout
from gpuffn.runtime.device import Device
from gpuffn.runtime.memory import Pool
from gpuffn.runtime.planning import PlanningDevice
from gpuffn.runtime.spares import Spares
from gpuffn.runtime.usage import STORAGE_USAGE

POISON = 0x7FC07E00  # NaN as f32, and in both halves as f16
GUARD_BYTES = 256


@pytest.fixture(autouse=True)
def poison_and_guards(monkeypatch):
    """Results start as NaN, and every buffer is followed by NaN inside its binding, which must stay as it is.

    Drivers return 0 for a read past a binding and drop such a write, and either would hide a missing guard.
    """
    allocate = Device.allocate
    tensor_range = binding_layout.tensor_range
    guarded = []

    def allocate_guarded(device, nbytes, usage=STORAGE_USAGE, poisoned_from=None):
        if usage != STORAGE_USAGE or isinstance(device, PlanningDevice):
            return allocate(device, nbytes, usage)
        storage, end = allocate(device, nbytes + GUARD_BYTES), -(-nbytes // 4) * 4
        start = end if poisoned_from is None else poisoned_from
        device.upload(storage, start, np.full((storage.nbytes - start) // 4, POISON, np.uint32).view(np.uint8))
        if len(guarded) < 500:
            guarded.append((device, storage.buffer, end))
        storage.nbytes -= GUARD_BYTES
        return storage

    def range_with_guard(name, tensor, granule):
        bound, start = tensor_range(name, tensor, granule)
        room = min(bound.storage.buffer.size - bound.offset, tensor.device.limits["max-storage-buffer-binding-size"])
        return bound._replace(size=min(bound.size + GUARD_BYTES, room)), start

    monkeypatch.setattr(Device, "allocate", allocate_guarded)
    monkeypatch.setattr(Device, "take", lambda device, nbytes: allocate_guarded(device, nbytes, poisoned_from=0))
    monkeypatch.setattr(Spares, "put", lambda spares, storage: None)
    monkeypatch.setattr(Pool, "take", lambda pool, nbytes: allocate_guarded(pool._device, nbytes, poisoned_from=0))
    monkeypatch.setattr(binding_layout, "tensor_range", range_with_guard)
    yield
    for device in {each[0] for each in guarded}:
        device.synchronize()
    for device, buffer, end in guarded:
        assert set(np.frombuffer(device.wgpu.queue.read_buffer(buffer, end), np.uint32)) == {POISON}
