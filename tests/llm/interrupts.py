"""Ctrl-C at seeded points, after each of which the next answer must be right.

python -m tests.llm.interrupts FOLDER COUNT [EMBEDDER]

With an embedding model's folder it tries every kind of work, and otherwise the plain calls. A long run has a process of
its own, since what goes wrong may be an abort or a hang.
"""

import faulthandler
import random
import signal
import sys
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import gpuffn as gf

OPTIONS = {"max_tokens": 3, "ignore_eos": True, "temperature": 1.0, "seed": 1}
LONG = OPTIONS | {"max_tokens": 12}
STEM = list(range(40, 61))  # a whole block of the cache, and a part of the next


class Work(NamedTuple):
    call: Callable[[], object]
    share: int = 1
    """Its weight in the seeded choice."""
    prepare: Callable[[], object] = lambda: None
    """It comes before a call that will be interrupted, and not before the next."""


def plain_works(model):
    messages = [{"role": "user", "content": "Hi"}]
    x = gf.tensor([[1.0, 2.0]])
    return {
        "a repeated prompt": Work(lambda: model.generate("Hey", **OPTIONS), 8),
        "a chat": Work(lambda: model.chat(messages, **OPTIONS), 3),
        "a stream": Work(lambda: list(model.stream("Hello", logits_hook=lambda *_: None, **OPTIONS)), 3),
        "an op": Work(lambda: gf.run_linear(x, x).numpy().tolist()),
    }


def every_work(model, folder, embedder_folder):
    drafting = gf.load(folder, context=64, draft=folder)
    guessing = gf.load(folder, context=64, draft="prompt")
    embedder = gf.load(embedder_folder)
    x = gf.tensor([[1.0, 2.0]])
    kept = gf.zeros((1, 2))

    def three_tokens():
        return model.generate([5, 6, 7], **OPTIONS)

    def empty_the_cache():
        model.engine.set_limits(model.engine.limits, budget=0)

    def cache_three_tokens():
        """With room to spare, so that the next call copies their block."""
        empty_the_cache()
        three_tokens()

    def shared_prefixes():
        return model.generate_batch([[*STEM, 1], [*STEM, 2, 3]], progress=False, **OPTIONS)

    def changed_logits():
        completion = model.generate([5, 6, 7], logprobs=1, logit_bias={9: 2.0}, **OPTIONS)
        return completion.tokens, [round(each.logprob, 2) for each in completion.logprobs]

    def drafted(speculating, prompt, **options):
        completion = speculating.generate(prompt, max_tokens=5, ignore_eos=True, **options)
        assert completion.stats.drafted_tokens
        return completion.tokens

    def embedding():
        return embedder.embed(["the sea", "a cat in winter"], progress=False).tolist()

    def block():
        before = (x + x).numpy().tolist()  # a recorder that was left open would take this op
        with gf.CommandRecorder() as recorder:
            recorder.write(kept, [[3.0, 4.0]])
            recorder.copy(kept + x, kept)
        return before, kept.numpy().tolist()

    def model_in_a_block():
        with gf.CommandRecorder():
            y = x + x
            completion = three_tokens()
        return completion, y.numpy().tolist()

    return plain_works(model) | {
        "a copied block": Work(three_tokens, 8, cache_three_tokens),
        "a new cache": Work(three_tokens, 3, model.drop_cache),
        "new graphs": Work(three_tokens, 3, lambda: model.engine.runner.graphs.clear()),
        "shared prefixes": Work(shared_prefixes, 8),
        "a new shared prefix": Work(shared_prefixes, 3, empty_the_cache),
        "changed logits": Work(changed_logits, 3),
        "a draft model": Work(lambda: drafted(drafting, [5, 6, 7]), 6),
        "drafts from the prompt": Work(lambda: drafted(guessing, [9] * 6, logit_bias={9: 100.0}), 4),
        "embedding": Work(embedding, 4),
        "a first embedding": Work(embedding, 3, lambda: embedder._runner.graphs.clear()),
        "a block": Work(block, 8),
        "a model in a block": Work(model_in_a_block, 3),
    }


def run(work, on_event):
    """`on_event` gets the frame and the kind of each call and return."""

    def profile(frame, event, argument):
        if event == "c_call" and argument.__name__ == "__exit__":
            return  # Python handles no signal between a block and its lock's release
        on_event(frame, event)

    work.prepare()
    sys.setprofile(profile)
    try:
        work.call()
    finally:
        sys.setprofile(None)


def count_events(work):
    events = []
    run(work, lambda frame, event: events.append(event))
    return len(events)


def throw():
    raise KeyboardInterrupt


def send_signal():
    signal.raise_signal(signal.SIGINT)


def interrupt_at(point, work, interrupt=throw, counts=lambda frame, event: True):
    """Interrupt `work` at the event numbered `point`, among those that `counts` picks.

    Returns the `KeyboardInterrupt`, or None if the work had too few events. A prompt or a notebook keeps the last
    exception, and with it every frame that was cut short, so the caller should hold it too.
    """
    events = 0

    def on_event(frame, event):
        nonlocal events
        if counts(frame, event):
            events += 1
            if events == point:
                interrupt()

    try:
        run(work, on_event)
    except KeyboardInterrupt as error:
        return error
    assert events < point, f"the interrupt at {point} was swallowed"
    return None


def interrupt_at_seeded_points(model, works, count, before_each=lambda number: None):
    rng = random.Random(0)
    expected = {name: work.call() for name, work in works.items()}
    lengths = {name: min(count_events(work), count_events(work)) for name, work in works.items()}
    shares = [work.share for work in works.values()]
    other_text = model.generate("Other", **LONG).text
    interrupted = 0
    with ThreadPoolExecutor(1) as thread:
        while interrupted < count:
            before_each(interrupted)
            (name,) = rng.choices(list(works), shares)
            work = works[name]
            point = rng.randrange(1, lengths[name])
            other = model.stream("Other", **LONG)
            start = next(other) if interrupted % 10 == 0 else None
            error = interrupt_at(point, work, rng.choice([throw, send_signal]))
            interrupted += error is not None
            try:
                # From another thread, which a lock that was left held would stop.
                assert thread.submit(work.call).result(60) == expected[name]
                # Only this thread would see a recorder that was left open.
                assert works["an op"].call() == expected["an op"]
                assert (gf.tensor([1.0]) + 1).item() == 2
                assert start is None or start + "".join(other) == other_text
            except Exception as failure:
                failure.add_note(f"After the interrupt at {point} of {name}:")
                failure.add_note("".join(traceback.format_exception(error)))
                raise
    return interrupted


def main(folder, count, embedder_folder=None):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    model = gf.load(folder, context=64)
    works = every_work(model, folder, embedder_folder) if embedder_folder else plain_works(model)

    def before_each(number):
        faulthandler.dump_traceback_later(60, exit=True)
        model.device.backend.can_be_lost = number % 4 == 1  # so that a GPU's way of waiting is tried too

    print(interrupt_at_seeded_points(model, works, int(count), before_each))


if __name__ == "__main__":
    main(*sys.argv[1:])
