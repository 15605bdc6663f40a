"""Text as it is generated."""

import asyncio
from collections.abc import Iterator
from typing import Self

from gpuffn.engine.completion import Completion
from gpuffn.engine.engine import Engine
from gpuffn.engine.generation import Generation
from gpuffn.text.replies import Piece


class Stream:
    """An iterator of text, for `for` and `async for`. Closing it, leaving its `with` or dropping it stops the generation.

    In a chat it yields the answer alone. `pieces()` also has the reasoning and the tool calls.
    """

    def __init__(self, engine: Engine, generation: Generation) -> None:
        self._engine = engine
        self._generation = generation
        self._taken = 0
        """The reader has had this many of the generation's pieces."""
        self._started = False

    def _next_piece(self) -> Piece | None:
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
            generation.completion()  # This raises the generation's error, if it has one.
            return None
        self._taken += 1
        return generation.pieces[self._taken - 1]

    def pieces(self) -> Iterator[Piece]:
        """Yield pairs of ("reasoning", text), ("text", text) or ("call", a `ToolCall`), in the order in which they come."""
        return iter(self._next_piece, None)

    def _next_text(self) -> str | None:
        return next((piece.value for piece in self.pieces() if piece.kind == "text"), None)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        piece = self._next_text()
        if piece is None:
            raise StopIteration
        return piece

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> str:
        try:
            piece = await asyncio.to_thread(self._next_text)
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
        """Stop the generation."""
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
        if hasattr(self, "_generation"):  # Ctrl-C may have cut `__init__` short.
            self.close()
