"""What a language model and an encoder have in common, once they are loaded."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from typing import Self

from gpuffn.engine.profile import Profile, Profiler
from gpuffn.io.checkpoint import Checkpoint
from gpuffn.runtime.device import Device
from gpuffn.text.tokenizer import Tokenizer


class Loaded(ABC):
    def __init__(self, checkpoint: Checkpoint, context: int, device: Device) -> None:
        self.name = checkpoint.name
        self.context = context
        self.device = device
        self._checkpoint = checkpoint
        self._profiler = Profiler()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r}, context={self.context}, device={self.device})"

    @property
    def tokenizer(self) -> Tokenizer:
        """Turns text into token ids, and back."""
        return self._checkpoint.tokenizer

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def profile(self) -> AbstractContextManager[Profile]:
        """`with model.profile() as profile:` adds up the GPU time, by kernel, of all that the model runs in the block.

        Compiling is not counted. Each step is waited for, so the wall time in the block is longer than usual.
        """
        return self._profiler.running(self.device)
