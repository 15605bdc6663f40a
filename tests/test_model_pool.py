"""Which models are loaded, with stand-ins for them, so that each load and each request ends when a test says."""

import asyncio
import random
import threading
import types

import pytest

import gpuffn as gf
from gpuffn.llm.loading import LoadOptions
from gpuffn.serve import pool as module
from gpuffn.serve.catalog import Entry
from gpuffn.serve.pool import Pool, Room
from gpuffn.serve.protocol import RequestError


class Harness:
    def __init__(self, room, companions="", **sizes):
        fixed = {
            "source": "",
            "options": LoadOptions(),
            "checkpoint": None,
            "task": "generate",
            "context": 1,
            "sees_images": False,
        }
        self.entries = {
            name: Entry(name=name, buffers=[size], private_paths=[], is_companion=name in companions, **fixed)
            for name, size in sizes.items()
        }
        self.pool = Pool(list(self.entries.values()), self.load, room, capacity=50)
        self.loaded = set()
        self.most_loaded = 0
        self.may_load = threading.Event()
        self.may_load.set()
        self.faults = []

    def load(self, entry, beside):
        assert self.may_load.wait(30)
        if self.faults:
            raise self.faults.pop()
        self.loaded.add(entry.name)
        self.most_loaded = max(self.most_loaded, len(self.loaded))
        return types.SimpleNamespace(name=entry.name, worker=None, close=lambda: self.loaded.remove(entry.name))

    def lease(self, name):
        return self.pool.lease(self.entries[name], 1)

    async def held(self, name):
        lease = self.lease(name)
        await asyncio.wait_for(lease.granted, 30)
        return lease

    async def use(self, names):
        for name in names:
            (await self.held(name)).release()
        return "".join(sorted(self.loaded))


def on_a_loop(test):
    def run(monkeypatch):
        asyncio.run(test(monkeypatch))

    return run


@on_a_loop
async def test_the_model_that_was_used_longest_ago_makes_room(_):
    assert await Harness(Room(2, 100), a=1, b=1, c=1).use("abac") == "ac"
    assert await Harness(Room(None, 100), a=40, b=40, c=40).use("abac") == "ac"
    assert await Harness(Room(None, 100), a=40, b=40, c=90).use("abc") == "c"
    assert await Harness(Room(None, 100), a=40, b=200).use("ab") == "b"
    assert await Harness(Room(None, None), a=1, b=1).use("ab") == "b"
    assert await Harness(Room(None, 100), companions="e", e=10, a=95, b=95).use("eab") == "be"


@on_a_loop
async def test_a_load_holds_up_no_other_model(_):
    harness = Harness(Room(2, 100), a=1, b=1, c=1)
    await harness.use("ba")
    harness.may_load.clear()
    waiting = harness.lease("c")
    await asyncio.sleep(0.05)
    assert harness.lease("a").granted.done()
    assert not waiting.granted.done()
    harness.may_load.set()
    assert (await waiting.granted).name == "c"


@on_a_loop
async def test_a_busy_model_is_never_cut_short_and_cannot_starve_another(monkeypatch):
    monkeypatch.setattr(module, "PATIENCE_SECONDS", 0.05)
    harness = Harness(Room(1, 100), a=1, b=1)
    running = await harness.held("a")
    waiting = harness.lease("b")
    while (later := harness.lease("a")).granted.done():
        later.release()
        await asyncio.sleep(0.01)
    assert harness.loaded == {"a"}
    running.release()
    await waiting.granted
    assert not later.granted.done()
    waiting.release()
    assert (await later.granted).name == "a"


@on_a_loop
async def test_nothing_makes_room_for_a_client_that_has_left(monkeypatch):
    monkeypatch.setattr(module, "PATIENCE_SECONDS", 0)
    harness = Harness(Room(1, 100), a=1, b=1)
    running = await harness.held("a")
    waiting = harness.lease("b")
    await asyncio.sleep(0.01)
    later = harness.lease("a")
    waiting.release()
    await later.granted
    running.release()
    assert harness.pool.slots[harness.entries["a"]].loads == 1


@on_a_loop
async def test_a_load_that_fails(_):
    harness = Harness(Room(None, 100), a=1, b=1)
    await harness.use("a")
    harness.faults = [gf.FileError("/secret/path is missing")]
    with pytest.raises(RequestError, match=r"^b could not be loaded\. The server's log has the cause\.$"):
        await harness.held("b")
    assert harness.loaded == {"a"}
    harness.faults = [gf.OutOfMemoryError("Another program has it")]
    assert await harness.use("b") == "b"


@on_a_loop
async def test_random_requests_all_get_their_model(monkeypatch):
    monkeypatch.setattr(module, "PATIENCE_SECONDS", 0.002)
    harness = Harness(Room(2, 100), a=1, b=1, c=1, d=1)

    async def client(seed):
        rng = random.Random(seed)
        for _ in range(60):
            lease = harness.lease(name := rng.choice("abcd"))
            if rng.random() < 0.8:
                assert (await lease.granted).name == name
                await asyncio.sleep(rng.random() / 1000)
                assert name in harness.loaded
            else:
                await asyncio.sleep(0)
            lease.release()

    await asyncio.wait_for(asyncio.gather(*map(client, range(12))), 60)
    assert harness.most_loaded == 2
    assert [(slot.users, slot.sequences, slot.waiting) for slot in harness.pool.slots.values()] == [(0, 0, [])] * 4
