"""Ctrl-C at seeded points of a generation: python -m tests.llm.interrupts FOLDER COUNT

It has a process of its own, since what goes wrong is an abort or a hang.
"""

import faulthandler
import random
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import gpuffn as gf

OPTIONS = {"max_tokens": 3, "ignore_eos": True, "temperature": 1.0, "seed": 1}


def run(work, point=None, interrupt=None):
    """Returns the number of calls and returns. `interrupt` is called at the one numbered `point`."""
    events = 0

    def count(frame, event, argument):
        nonlocal events
        if event == "c_call" and argument.__name__ == "__exit__":
            return  # Python handles no signal between a block and its lock's release
        events += 1
        if events == point:
            interrupt()

    sys.setprofile(count)
    try:
        work()
    finally:
        sys.setprofile(None)
    return events


def throw():
    raise KeyboardInterrupt


def main(folder, count):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    model, rng = gf.load(folder, context=64), random.Random(0)
    messages, x = [{"role": "user", "content": "Hi"}], gf.tensor([[1.0, 2.0]])
    works = [
        lambda: model.generate("Hey", **OPTIONS),
        lambda: model.chat(messages, **OPTIONS),
        lambda: list(model.stream("Hello", logits_hook=lambda *_: None, **OPTIONS)),
        lambda: gf.run_linear(x, x).numpy().tolist(),
    ]
    expected, interrupted = [work() for work in works], 0
    long = OPTIONS | {"max_tokens": 12}
    other_text = model.generate("Other", **long).text
    lengths = [min(run(work), run(work)) for work in works]
    with ThreadPoolExecutor(1) as thread:
        while interrupted < count:
            faulthandler.dump_traceback_later(60, exit=True)
            model.device.backend.can_be_lost = interrupted % 4 == 1  # so that a GPU's way of waiting is tried too
            index = rng.choices(range(len(works)), [8, 3, 3, 1])[0]
            point, other = rng.randrange(1, lengths[index]), model.stream("Other", **long)
            start = next(other) if interrupted % 10 == 0 else None
            try:
                events = run(works[index], point, rng.choice([throw, lambda: signal.raise_signal(signal.SIGINT)]))
                assert events < point, f"the interrupt at {point} of work {index} was swallowed"
            except KeyboardInterrupt:
                interrupted += 1
            # From another thread, which a lock that was left held would stop.
            assert thread.submit(works[index]).result() == expected[index], (index, point)
            assert start is None or start + "".join(other) == other_text, (index, point)
    print(interrupted)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
