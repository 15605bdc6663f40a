"""The scheduler with no device. A stand-in for the model keeps in each block the very tokens that it depends on."""

import random
import zlib

import pytest

from gpuffn.engine.limits import Limits
from gpuffn.engine.request import Output, Request
from gpuffn.engine.scheduler import Scheduler
from gpuffn.engine.step import UNREAD
from gpuffn.kernels.positions import BLOCK
from gpuffn.nn.cache import RECURRENT, Group

FULL, WINDOW = Group("full"), Group("windowed", 21)
MODELS = {"full": [FULL], "windowed": [WINDOW], "both": [FULL, WINDOW], "recurrent": [FULL, RECURRENT]}


def follower(tokens, long_rope=False):
    return zlib.crc32(bytes([*tokens, long_rope])) % 3


def alone(prompt, count, long_after=None):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(follower(tokens, bool(long_after) and len(tokens) > long_after))
    return tokens


class Counting(Request):
    is_paused = False

    def __init__(self, prompt, count):
        super().__init__(list(prompt), len(prompt) + count - 1, len(prompt) - 1)
        self.prompt, self.count = prompt, count

    def accept(self, output):
        self.history.append(output.token)
        if len(self.history) > self.max_positions:
            self.finish_reason = self.finish_reason or "length"


class Machine:
    """It runs one step ahead of its updates, as the engine does."""

    def __init__(self, blocks, sequences=4, step_tokens=24, long_after=None):
        self.scheduler = Scheduler(Limits(sequences, blocks, step_tokens, step_tokens), long_after)
        self.memory, self.drawn, self.in_flight, self.steps = {group: {} for group in blocks}, {}, None, []

    def forward(self, chunk):
        tokens = [self.drawn[chunk.request]] if chunk.tokens == [UNREAD] else chunk.tokens
        known = (*chunk.request.history[: chunk.start], *tokens)
        if RECURRENT in self.memory:
            assert not chunk.start or self.memory[RECURRENT][chunk.state] == known[: chunk.start]
            self.memory[RECURRENT][chunk.state] = known
        for group, table in chunk.tables.items():
            for position in range(group.first_visible(chunk.start), chunk.end):
                cells, value = (
                    self.memory[group].setdefault(table[position // BLOCK], {}),
                    (known[: position + 1], chunk.long_rope),
                )
                if position >= chunk.start:
                    cells[position % BLOCK] = value
                assert cells[position % BLOCK] == value
        return [
            Output(follower(known[: end + 1], chunk.long_rope)) for end in range(chunk.end - chunk.outputs, chunk.end)
        ]

    def settle(self):
        if self.in_flight:
            self.scheduler.update(*self.in_flight)
        self.in_flight = None

    def step(self):
        step = self.scheduler.schedule()
        for group, source, destination in step.copies:
            held = self.memory[group][source]
            self.memory[group][destination] = held if group == RECURRENT else dict(held)
        outputs = [self.forward(chunk) for chunk in step.chunks]
        self.drawn = {chunk.request: own[-1].token for chunk, own in zip(step.chunks, outputs, strict=True) if own}
        self.settle()
        self.in_flight = step, outputs
        self.steps.append(step.chunks)

    def run(self, *requests):
        self.scheduler.waiting.extend(requests)
        first = len(self.steps)
        while self.scheduler.waiting or self.scheduler.running:
            self.step()
            assert len(self.steps) < first + 5000
        self.settle()
        return sum(len(chunk.tokens) for chunks in self.steps[first:] for chunk in chunks)


@pytest.mark.parametrize("name", MODELS)
def test_random_arrivals_cancellations_drafts_and_a_cache_far_too_small(name):
    for seed in range(60):
        rng, long_after = random.Random(seed), 50 if seed % 5 == 0 and name != "recurrent" else None
        machine = Machine(
            {group: rng.randint(1, 14) for group in MODELS[name]},
            rng.randint(1, 5),
            rng.choice([5, 24, 80]),
            long_after,
        )
        scheduler, requests = machine.scheduler, []
        stems = [rng.choices(range(3), k=80) for _ in range(2)]
        for _ in range(150):
            if rng.random() < 0.15:
                stem = rng.choice(stems + [each.history for each in requests[-2:]])[: rng.randint(0, 80)]
                requests.append(Counting(stem + rng.choices(range(3), k=rng.randint(1, 9)), rng.randint(1, 25)))
                requests[-1].message_ends = {2} if seed % 3 == 0 else None
                scheduler.waiting.append(requests[-1])
            chosen, chance = rng.choice(requests or [Counting([0], 1)]), rng.random()
            if chance < 0.03:
                chosen.cancel()
            elif chance < 0.1:
                chosen.is_paused = not chosen.is_paused
            elif chance < 0.12:
                machine.in_flight = scheduler.rewind()
            elif chance < 0.4 and name != "recurrent":
                machine.settle()
                for each in scheduler.running:
                    each.drafts = [*alone(each.history, rng.randint(0, 6), long_after)[len(each.history) :], 0, 1]
            machine.step()
        for request in requests:
            request.is_paused = False
        machine.run()
        for request in requests:
            expected = alone(request.prompt, request.count, long_after)
            assert request.history == (
                expected if request.finish_reason == "length" else expected[: len(request.history)]
            )
        assert [pool.unused for pool in scheduler.pools] == [pool.size for pool in scheduler.pools]


def roomy(name, **options):
    return Machine(dict.fromkeys(MODELS[name], 400), **{"sequences": 8, "step_tokens": 512} | options)


@pytest.mark.parametrize("name", MODELS)
def test_32_prompts_that_share_1000_tokens(name):
    shared = random.Random(0).choices(range(3), k=1000)
    assert roomy(name).run(*(Counting([*shared, 3 + index, *[0] * 9], 1) for index in range(32))) == 1000 + 32 * 10


@pytest.mark.parametrize("name", MODELS)
def test_conversations_take_turns(name):
    machine, histories = roomy(name), [[3] * 70, [4] * 41]
    machine.run(*(requests := [Counting(each, 30) for each in histories]))
    for request in requests:
        assert machine.run(Counting([*request.history, 5], 1)) == 2
        assert machine.run(Counting(request.prompt, 1)) == 1


def test_the_least_recently_used_goes_first_and_its_end_before_its_start():
    machine, (a, b, c) = Machine({FULL: 5}, step_tokens=99), ([token] * 32 for token in (3, 4, 5))
    for prompt in (a, b, [*a, 0], c):
        machine.run(Counting(prompt, 1))
    assert [machine.run(Counting([*prompt, 0], 1)) for prompt in (a, b)] == [1, 33]


def test_prefill_and_decode_share_a_step():
    machine = roomy("full", step_tokens=20)
    machine.run(Counting([1], 9), Counting([2] * 50, 1))
    assert [[len(chunk.tokens) for chunk in chunks] for chunks in machine.steps[:4]] == [[1, 19], [1, 19], [1, 12], [1]]
