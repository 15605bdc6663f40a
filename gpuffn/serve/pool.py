"""Which of a server's models are on the GPU. A model is loaded when it is asked for, and an idle one makes room.

Each `Entry` of the catalog has a `Slot`, which holds a `Resident` while the model is loaded. A request holds a `Lease`.
All of this runs on the event loop. Loading and freeing run in a thread, one at a time and in the order of the requests.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from starlette.concurrency import run_in_threadpool

from gpuffn.errors import Error, OutOfMemoryError
from gpuffn.runtime.reservations import BLOCK_BYTES, fits
from gpuffn.serve.catalog import Entry
from gpuffn.serve.log import LOG
from gpuffn.serve.protocol import RequestError
from gpuffn.serve.residents import Resident, in_brief_turns

PATIENCE_SECONDS = 5.0
"""When a load has waited this long for busy models, the one that was used longest ago takes no new requests."""
STOPPING = "The server is shutting down"
Load = Callable[[Entry, Sequence[Resident]], Resident]
"""It loads an entry beside these models."""


class Room(NamedTuple):
    """What the loaded models may have together."""

    models: int | None
    nbytes: int | None
    """Where nobody knows, there is room for one model and its companions."""


class Slot:
    """The state of one entry."""

    def __init__(self, entry: Entry) -> None:
        self.entry = entry
        self.resident: Resident | None = None
        self.users = 0
        """So many leases keep it loaded."""
        self.sequences = 0
        """So many run or wait, also for the model to load."""
        self.waiting: list[Lease] = []
        self.loading: asyncio.Task[None] | None = None
        self.is_leaving = False
        """It grants no more leases, since another model has waited long for its room."""
        self.used_at = 0.0
        self.loads = 0


class Lease:
    """One request's place in a model's queue. Once it is `granted`, the model stays loaded until it is released."""

    def __init__(self, slot: Slot, sequences: int, when_released: Callable[[], None]) -> None:
        self.granted: asyncio.Future[Resident] = asyncio.get_running_loop().create_future()
        self._slot = slot
        self._sequences = sequences
        self._when_released = when_released
        self._is_held = False
        self._is_released = False
        slot.sequences += sequences
        slot.waiting.append(self)

    def grant(self, resident: Resident) -> None:
        self._is_held = True
        self._slot.users += 1
        self._slot.used_at = time.monotonic()
        self.granted.set_result(resident)

    def release(self, error: RequestError | None = None) -> None:
        """A request that is still waiting gets the `error`."""
        if self._is_released:
            return
        self._is_released = True
        slot = self._slot
        slot.sequences -= self._sequences
        if self._is_held:
            slot.users -= 1
            slot.used_at = time.monotonic()
        else:
            slot.waiting.remove(self)
            if error and not self.granted.done():
                self.granted.set_exception(error)
        self._when_released()


class Pool:
    def __init__(self, entries: Sequence[Entry], load: Load, room: Room, capacity: int) -> None:
        """`capacity` is the most sequences that may run or wait for one model."""
        self.slots = {entry: Slot(entry) for entry in entries}
        self.is_stopping = False
        self._load = load
        self._room = room
        self._capacity = capacity
        self._one_load = asyncio.Lock()
        self._released = asyncio.Event()

    @property
    def residents(self) -> list[Resident]:
        return [slot.resident for slot in self.slots.values() if slot.resident]

    @property
    def is_loading(self) -> bool:
        return any(slot.loading for slot in self.slots.values())

    @property
    def has_lost_its_device(self) -> bool:
        return any(resident.model.device.guard.is_lost for resident in self.residents)

    def add(self, entry: Entry, resident: Resident) -> None:
        slot = self.slots[entry]
        slot.resident = resident
        slot.loads += 1

    def require_running(self) -> None:
        if self.is_stopping:
            raise RequestError(503, STOPPING)

    def lease(self, entry: Entry, sequences: int) -> Lease:
        """Take a place for this many sequences, and start to load the model if it is not there."""
        slot = self.slots[entry]
        self.require_running()
        if sequences > self._capacity:
            raise RequestError(400, f"A request may have at most {self._capacity} answers, got {sequences}")
        if slot.sequences + sequences > self._capacity:
            raise RequestError(429, "The queue is full. Try again shortly.", code="rate_limit_exceeded")
        lease = Lease(slot, sequences, self._released.set)
        self._admit(slot)
        return lease

    def _admit(self, slot: Slot) -> None:
        """Let the waiting requests in, or else see that a load is on its way for them."""
        if slot.resident and not slot.is_leaving:
            # A request that was cancelled is about to release its lease.
            for lease in [each for each in slot.waiting if not each.granted.done()]:
                slot.waiting.remove(lease)
                lease.grant(slot.resident)
        elif slot.waiting and not slot.resident and not slot.loading:
            slot.loading = asyncio.create_task(self._load_in_turn(slot))

    async def _load_in_turn(self, slot: Slot) -> None:
        try:
            async with self._one_load:
                await self._load_with_room(slot)
        except Exception as error:
            name = slot.entry.name
            LOG.error("%s failed to load: %s", name, error, exc_info=None if isinstance(error, Error) else error)
            for lease in list(slot.waiting):
                lease.release(RequestError(500, f"{name} could not be loaded. The server's log has the cause."))
        slot.loading = None
        self._admit(slot)

    async def _load_with_room(self, slot: Slot) -> None:
        needs_all = False
        while await self._make_room(slot, needs_all):
            started = time.monotonic()
            try:
                with in_brief_turns():
                    self.add(slot.entry, await run_in_threadpool(self._load, slot.entry, self.residents))
            except OutOfMemoryError:  # Another program may have taken memory since the start.
                if needs_all or not self.residents:
                    raise
                needs_all = True
            else:
                LOG.info("Loaded %s in %.1f s", slot.entry.name, time.monotonic() - started)
                return

    def _fit_together(self, entries: Sequence[Entry]) -> bool:
        if self._room.models and len(entries) > self._room.models:
            return False
        further_devices = sum(not entry.is_companion for entry in entries) - 1
        if further_devices <= 0:  # Its own loading sees to that, with host memory.
            return True
        buffers = [size for entry in entries for size in entry.buffers]
        return self._room.nbytes is not None and fits(buffers, self._room.nbytes, [BLOCK_BYTES] * further_devices)

    def _in_the_way(self, slot: Slot, needs_all: bool) -> list[Slot]:
        """Return the loaded models of which one must go next, the one that was used longest ago first.

        With `needs_all` every one must, since the slot's model has run out of memory beside them.
        """
        loaded = sorted((each for each in self.slots.values() if each.resident), key=lambda each: each.used_at)
        if not needs_all and self._fit_together([each.entry for each in [*loaded, slot]]):
            return []
        if needs_all or len(loaded) == self._room.models:
            return loaded
        return [each for each in loaded if not each.entry.is_companion]

    async def _make_room(self, slot: Slot, needs_all: bool) -> bool:
        """No request is ever cut short for this. Return False if nobody waits for the model any more."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        leaving: Slot | None = None
        try:
            while slot.waiting and (others := self._in_the_way(slot, needs_all)):
                if idle := next((each for each in others if not each.users), None):
                    await self._unload(idle)
                    continue
                patience = deadline - time.monotonic()
                if patience <= 0 and not (leaving and leaving.resident):
                    leaving = others[0]
                    leaving.is_leaving = True
                self._released.clear()
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._released.wait(), patience if patience > 0 else None)
        finally:
            if leaving:
                leaving.is_leaving = False
                self._admit(leaving)
        return bool(slot.waiting)

    async def _unload(self, slot: Slot) -> None:
        resident = slot.resident
        assert resident
        slot.resident = None
        slot.is_leaving = False
        self._admit(slot)
        await run_in_threadpool(resident.close)
        LOG.info("Unloaded %s", slot.entry.name)

    def refuse_all(self) -> None:
        """End the requests that are left, without waiting for a step or a load that is running."""
        self.is_stopping = True
        for slot in self.slots.values():
            for lease in list(slot.waiting):
                lease.release(RequestError(503, STOPPING))
        for resident in self.residents:
            for job in resident.worker.jobs if resident.worker else ():
                job.cancel(RequestError(503, STOPPING))
                job.wake(is_over=True)

    def close(self) -> None:
        self.refuse_all()
        for resident in self.residents:
            if resident.worker:
                resident.worker.stop()
