"""Text as it is generated."""

import asyncio
from typing import Self

from gpuffn.engine.engine import Engine
from gpuffn.engine.generation import Completion, Generation


class Stream:
    """An iterator of text, for `for` and `async for`. Closing it, leaving its `with` or dropping it stops the generation."""

    def __init__(self, engine: Engine, generation: Generation) -> None:
        self._engine, self._generation, self._taken = engine, generation, 0
        self._started = False

    def _next_piece(self) -> str | None:
        generation = self._generation
        try:
            generation.read_tokens = None
            if not self._started:
                self._started = True
                self._engine.submit(generation)
            while self._taken == len(generation.pieces) and not generation.finish_reason:
                self._engine.step()
            generation.read_tokens = len(generation.tokens)
        except BaseException:
            self.close()
            raise
        if self._taken == len(generation.pieces):
            self._engine.settle()
            generation.completion()  # raises its error
            return None
        self._taken += 1
        return generation.pieces[self._taken - 1]

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        if (piece := self._next_piece()) is None:
            raise StopIteration
        return piece

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> str:
        try:
            piece = await asyncio.to_thread(self._next_piece)
        except asyncio.CancelledError:
            self.close()
            raise
        if piece is None:
            raise StopAsyncIteration
        return piece

    @property
    def completion(self) -> Completion:
        """All that has been generated so far."""
        return self._generation.completion()

    def close(self) -> None:
        self._generation.cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        if hasattr(self, "_generation"):  # Ctrl-C may have cut `__init__` short
            self.close()
