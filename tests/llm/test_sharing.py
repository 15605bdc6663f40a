"""What the scheduler's requests may share: the cache among strangers, and each step among prompts."""

import random

import pytest

from gpuffn.engine.limits import Limits
from gpuffn.engine.request import Scoring
from tests.llm.test_scheduler import FULL, MODELS, Counting, Machine, alone, roomy

END = 9
SYSTEM = [*random.Random(0).choices(range(3), k=40), END]
SECRET = random.Random(1).choices(range(3, 9), k=70)


def anonymous(prompt, count=1):
    request = Counting(prompt, count)
    request.message_ends = {END}
    return request


def work_for(request, machine):
    """The number of each step in which the request ran, with its tokens there."""
    return [
        (number, chunk.start, chunk.end)
        for number, chunks in enumerate(machine.steps)
        for chunk in chunks
        if chunk.request is request
    ]


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("when", ["later", "together", "first", "repeated"])
def test_the_work_does_not_tell_how_far_a_guess_is_right(name, when):
    told = alone([*SYSTEM, *SECRET], 40)

    def work(right):
        machine = roomy(name, step_tokens=48)
        victim = anonymous([*SYSTEM, *SECRET], 40)
        prompt = [*told[:right], *[10] * (len(told) - right), END]
        guess = anonymous(prompt)
        if when in ("later", "repeated"):
            machine.run(victim)
        if when == "repeated":
            machine.run(anonymous(prompt))
        machine.run(*{"together": [victim, guess], "first": [guess, victim]}.get(when, [guess]))
        return work_for(guess, machine), work_for(victim, machine)

    # A guess is either short of the whole prompt, or past it and within the answer.
    whole = len(SYSTEM) + len(SECRET)
    for lengths in ([len(SYSTEM), 43, 80, whole - 1], [whole, whole + 2, whole + 30]):
        assert [work(right) for right in lengths[1:]] == [work(lengths[0])] * (len(lengths) - 1)


@pytest.mark.parametrize("name", MODELS)
def test_a_guess_that_stops_short_finds_only_the_whole_messages(name):
    for right in (1, 2, 7, 8, 40, len(SECRET) - 1):
        machine = roomy(name)
        machine.run(anonymous([*SYSTEM, *SECRET]))
        assert machine.run(anonymous([*SYSTEM, *SECRET[:right]])) == right + len(SYSTEM) * (name == "recurrent")


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("has_stages", [False, True])
def test_strangers_share_whole_messages_and_whole_prompts(name, has_stages):
    for length in (31, 32, 33, 34):
        machine = roomy(name)
        machine.scheduler.set_limits(Limits(8, dict.fromkeys(MODELS[name], 400), 512, 512, has_stages))
        prompt = SECRET[:length]
        assert machine.run(*(anonymous(prompt) for _ in range(4))) == length + 3
        assert machine.run(anonymous([*prompt, 0, 1])) == 3
        assert machine.run(*(anonymous([*SYSTEM, first, 0]) for first in range(3, 7))) == len(SYSTEM) + 4 * 2


def test_a_prompt_that_was_scored_is_not_computed_again():
    assert roomy("full").run(Scoring(SECRET[:], 1), anonymous(SECRET)) == len(SECRET)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("ahead", ["one prompt", "its choices", "several prompts", "a scoring"])
def test_a_short_prompt_has_a_share_of_every_step(name, ahead):
    machine = roomy(name)
    machine.scheduler.set_limits(Limits(8, dict.fromkeys(MODELS[name], 400), 32, 16))
    long = {
        "one prompt": [Counting([3] * 600, 2)],
        "its choices": [Counting([3] * 600, 2) for _ in range(9)],
        "several prompts": [Counting([token] * 600, 2) for token in (3, 4, 5)],
        "a scoring": [Scoring([3] * 600, 1)],
    }[ahead]
    machine.scheduler.waiting.extend(long)
    machine.step()
    short = Counting([0, 1, 2, 1, 0], 6)
    machine.run(short)
    steps = 7 if name == "recurrent" else 6  # A state is saved before the prompt's last token.
    assert [number for number, _, _ in work_for(short, machine)] == list(range(1, 1 + steps))
    assert short.history == alone(short.prompt, 6)
    if ahead != "a scoring":
        unused = 18 * 32 - sum(len(chunk.tokens) for chunks in machine.steps[:18] for chunk in chunks)
        assert unused == steps - 6
        assert [each.history for each in long] == [alone(each.prompt, 2) for each in long]


def test_a_long_conversation_with_a_short_turn_counts_as_short():
    machine = roomy("full", step_tokens=32)
    machine.run(Counting([4] * 700, 1))
    machine.scheduler.waiting.append(Counting([3] * 600, 1))
    machine.step()
    arrival = len(machine.steps)
    turn = Counting([*[4] * 700, 0, 1], 1)
    machine.run(turn)
    assert work_for(turn, machine) == [(arrival, 700, 702)]


def test_short_prompts_without_end_leave_half_of_each_step_to_a_long_one():
    machine = roomy("full", step_tokens=32)
    long = Counting([3] * 320, 1)
    machine.scheduler.waiting.append(long)
    for number in range(21):
        machine.scheduler.waiting.extend(Counting([4 + number, index, *[0] * 10], 1) for index in range(3))
        machine.step()
    assert long.finish_reason == "length"


def test_no_prompt_is_let_into_the_room_that_a_running_one_needs():
    machine = Machine({FULL: 24}, step_tokens=32)
    assert machine.run(Counting([3] * 320, 1), Counting([4] * 200, 1)) == 520
    assert max(len(chunks) for chunks in machine.steps) == 1
