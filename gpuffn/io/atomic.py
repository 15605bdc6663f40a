"""Files that appear whole or not at all."""

import contextlib
import os
import secrets
import tempfile
from collections.abc import Iterator
from pathlib import Path

from gpuffn.errors import FileError

_PARTIAL_FILES = f".{'[0-9a-f]' * 12}.partial"


def made_folder(path: Path) -> Path:
    """Make the folder if it is missing, and check that a file can be written in it."""
    try:
        path.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
    except OSError as error:
        raise FileError(f"Cannot write to the folder {path}: {error.strerror or error}") from error
    return path


def _lock_of(partial: Path) -> Path:
    return partial.with_suffix(".lock")


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()


def _remove_abandoned(folder: Path) -> None:
    """A partial file whose lock is free was left by a process that was killed."""
    import filelock  # It is slow to import.

    for partial in folder.glob(_PARTIAL_FILES):
        if not _lock_of(partial).exists():
            continue
        with contextlib.suppress(OSError, NotImplementedError):  # A lock that is held raises an OSError too.
            with filelock.FileLock(_lock_of(partial), timeout=0):
                partial.unlink()
            _remove(_lock_of(partial))


@contextlib.contextmanager
def _partial_file(folder: Path) -> Iterator[Path]:
    """Yield a new hidden file, which is locked for as long as it exists."""
    import filelock

    partial = folder / f".{secrets.token_hex(6)}.partial"
    with contextlib.ExitStack() as cleanup:
        _lock_of(partial).touch(exist_ok=False)  # filelock would create a missing folder.
        cleanup.callback(_remove, _lock_of(partial))
        try:
            cleanup.enter_context(filelock.FileLock(_lock_of(partial), timeout=0))
        except (OSError, NotImplementedError):  # Some file systems have no locks, and can still be written.
            _remove(_lock_of(partial))
        cleanup.callback(_remove, partial)
        partial.touch(exist_ok=False)
        yield partial


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a hidden file beside `path` to write. At the end of the block it is flushed to the disk and renamed."""
    try:
        _remove_abandoned(path.parent)
        with _partial_file(path.parent) as partial:
            yield partial
            with partial.open("r+b") as file:
                os.fsync(file.fileno())
            partial.replace(path)
    except OSError as error:
        if isinstance(error, FileError):
            raise
        raise FileError(f"Cannot write {path}: {error.strerror or error}") from error
