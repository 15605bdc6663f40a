"""The models that a server was started with, and which of them a request names."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from gpuffn.errors import ArgumentError
from gpuffn.io.checkpoint import Checkpoint
from gpuffn.llm.loading import LoadOptions
from gpuffn.serve.protocol import RequestError

_ADVICE = {
    "generate": "Each of its models is an encoder.",
    "embed": "Start it with --embedding-model.",
    "rerank": "Start it with --rerank-model.",
}


@dataclass(frozen=True, eq=False, kw_only=True)
class Entry:
    """One model, which has been checked from its headers and need not be loaded."""

    name: str
    source: str
    options: LoadOptions
    checkpoint: Checkpoint
    """It is kept with its tokenizer, since building one keeps every other thread from running."""
    task: str
    """This is "generate", "embed" or "rerank"."""
    context: int
    sees_images: bool
    buffers: Sequence[int]
    """The sizes of all that it holds on the GPU, once its cache is full."""
    private_paths: Sequence[Path]
    """Errors may name these files and folders, or others beside them. No client must learn where they lie."""
    is_companion: bool = False
    """It is the --embedding-model or the --rerank-model, for which every other model leaves room."""

    def public(self, message: str) -> str:
        paths = sorted(self.private_paths, key=lambda path: len(str(path)), reverse=True)
        for path in paths:
            message = message.replace(str(path), self.name)
        for folder in (path.parent for path in paths if path.parent.name):
            message = message.replace(f"{folder}{os.sep}", "")
        return message


class Choice(NamedTuple):
    """What a request can name: a model, or one of its LoRAs."""

    entry: Entry
    lora: str | None = None

    @property
    def name(self) -> str:
        return self.lora or self.entry.name


class Catalog:
    def __init__(self, entries: Sequence[Entry]) -> None:
        self.entries = entries
        seen = set()
        for choice in self.choices():
            if (choice.entry.task, choice.name) in seen:
                raise ArgumentError(
                    f"Two models are named {choice.name!r}. Give each a name of its own, as NAME=MODEL."
                )
            seen.add((choice.entry.task, choice.name))

    def choices(self, task: str | None = None) -> Iterator[Choice]:
        for entry in self.entries:
            if task in (None, entry.task):
                yield Choice(entry)
                yield from (Choice(entry, name) for name in entry.options.loras)

    def require(self, task: str) -> None:
        if not any(self.choices(task)):
            raise RequestError(
                404, f"This server has no model that can {task}. {_ADVICE[task]}", code="model_not_found"
            )

    def named(self, wanted: str, task: str | None = None) -> Choice:
        for choice in self.choices(task):
            if choice.name == wanted:
                return choice
        names = ", ".join(repr(choice.name) for choice in self.choices(task))
        raise RequestError(404, f"model must be one of {names}, got {wanted!r:.100}", "model", "model_not_found")

    def choose(self, wanted: str | None, task: str | None = None) -> Choice:
        """A request that names nothing gets the first. Where only one could answer, any name gets that."""
        first, *others = self.choices(task)
        return self.named(wanted, task) if wanted and others else first
