"""The folder into which a run writes."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import filelock

from gpuffn.errors import ArgumentError, StateError
from gpuffn.io.atomic import made_folder
from gpuffn.io.hf import peft
from gpuffn.training import checkpoints

_LOCK = ".finetune.lock"


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Make the folder, and keep other runs out of it. The system releases the lock of a process that is killed."""
    lock = filelock.FileLock(made_folder(folder) / _LOCK, blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise StateError(f"Another run is training into {folder}. Wait for it, or name another folder.") from None
    except (NotImplementedError, OSError):
        pass  # Some network file systems have no locks, and training on them must still work.
    try:
        yield
    finally:
        lock.release()


def require_unlocked(folder: Path) -> None:
    """It makes nothing, so it suits a run that is only being checked."""
    if (folder / _LOCK).exists():
        with locked(folder):
            pass


def require_room_for_a_new_run(folder: Path, resume: bool, overwrite: bool) -> None:
    if overwrite:
        return
    if (folder / checkpoints.FILE).exists():
        raise ArgumentError(f"{folder} has a LoRA already. Name another folder, or ask to resume or to overwrite.")
    if (folder / peft.WEIGHTS).exists():
        cause = f"has no {checkpoints.FILE} to resume from, only a LoRA" if resume else "has a LoRA already"
        raise ArgumentError(
            f"{folder} {cause}. To train that further, load it as the model's lora and name another folder. "
            "To replace it, ask to overwrite."
        )
