"""Files that appear whole or not at all."""

import contextlib
import os
import secrets
import tempfile
from collections.abc import Iterator
from pathlib import Path

from gpuffn.errors import FileError


def made_folder(path: Path) -> Path:
    """It exists afterwards, and takes files."""
    try:
        path.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
    except OSError as error:
        raise FileError(f"Cannot write to the folder {path}: {error.strerror or error}") from error
    return path


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a hidden file beside `path` to write. At the end of the block it is flushed to the disk and renamed."""
    partial = path.with_name(f".{secrets.token_hex(6)}.partial")
    try:
        partial.touch(exist_ok=False)
        yield partial
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        if isinstance(error, FileError):
            raise
        raise FileError(f"Cannot write {path}: {error.strerror or error}") from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
