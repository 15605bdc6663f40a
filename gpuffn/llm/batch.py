"""Running many requests to their ends."""

import traceback
from collections import deque
from collections.abc import Sequence

from gpuffn.engine.engine import Engine
from gpuffn.engine.request import Request
from gpuffn.progress import progress_bar


def detached(error: Exception) -> Exception:
    """Turn the error's traceback into a note, since the frames would keep the whole cache alive."""
    if error.__traceback__:
        error.add_note("".join(traceback.format_tb(error.__traceback__)).rstrip())
    causes: list[BaseException] = [error]
    for each in causes:  # The list grows as the chain is followed.
        each.__traceback__ = None
        causes += [cause for cause in (each.__cause__, each.__context__) if cause and cause not in causes]
    return error


def run_all(engine: Engine, requests: Sequence[Request], progress: bool, keeps_going: bool = False) -> None:
    """Run the requests to their ends. The first error is raised at once, unless `keeps_going` is set."""
    remaining = deque(requests)
    active: list[Request] = []
    try:
        with progress_bar("Generating", len(requests), progress) as advance:
            while remaining or active:
                # The scheduler gets one more request than can run, to see what that one shares with the others.
                while remaining and len(active) <= engine.limits.sequences:
                    active.append(remaining.popleft())
                    engine.submit(active[-1])
                engine.step()
                for request in active:
                    if request.error:
                        if not keeps_going:
                            raise request.error
                        detached(request.error)
                unfinished = [request for request in active if not request.finish_reason]
                advance(len(active) - len(unfinished))
                active = unfinished
        engine.settle()
    finally:
        for request in active:
            request.cancel()
