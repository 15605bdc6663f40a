"""Where a checkpoint's files are: a folder, whose files must not change while they are in use."""

import contextlib
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import BinaryIO

from gpuffn.errors import Error, FileError, MissingFileError
from gpuffn.settings import Settings

_LFS_POINTER = b"version https://git-lfs"
_MAX_TEXT_BYTES = 256 << 20


def refuse_pointer(name: str, start: bytes) -> None:
    if start.startswith(_LFS_POINTER):
        raise FileError(f"{name} is a Git LFS pointer, not the file itself: run `git lfs pull`, or download the file")


class DownloadError(FileError):
    """The Hub has a file, and did not give it."""


def _leaves_folder(name: str) -> bool:
    on_windows = PureWindowsPath(name)  # It splits at both kinds of slash.
    return ".." in on_windows.parts or bool(on_windows.anchor or PurePosixPath(name).anchor)


class Folder:
    """A folder on this machine. It notes the version of each file that it reads, and refuses to read another."""

    _failures: tuple[type[Exception], ...] = (OSError,)

    def __init__(self, root: Path) -> None:
        self.root = root.absolute()
        self._stamps: dict[str, tuple[int, ...]] = {}

    def __str__(self) -> str:
        return str(self.root)

    def describe(self, name: str) -> str:
        return str(self.root / name)

    def names(self) -> list[str]:
        with self.reading(""):
            return sorted(path.name for path in self.root.iterdir())

    def has(self, name: str) -> bool:
        return os.path.isfile(self.root / name)  # noqa: PTH113 (Path.is_file raises on a name that is too long)

    def fetch(self, names: Sequence[str]) -> None:
        """Download any of these files that are not on this machine."""

    def require(self, name: str) -> None:
        if _leaves_folder(name):  # Names also come from inside a checkpoint, which must not reach other files.
            raise FileError(f"{self} names a file outside itself, {name!r}")
        if not self.has(name):
            raise MissingFileError(f"{self.describe(name)} is missing")

    def _require_same(self, name: str) -> None:
        status = (self.root / name).stat()
        stamp = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        if self._stamps.setdefault(name, stamp) != stamp:
            raise FileError(f"{self.describe(name)} changed while the model was being loaded. Load it again.")

    def require_unchanged(self) -> None:
        """Refuse to go on if a file has changed since it was first read."""
        for name in self._stamps:
            with self.reading(name):
                self._require_same(name)

    def has_read(self, path: Path) -> bool:
        """Say whether `path` leads to one of the files that have been read, by any link."""
        return path.exists() and any(path.samefile(self.root / name) for name in self._stamps)

    @contextlib.contextmanager
    def reading(self, name: str) -> Iterator[None]:
        """Turn a failure within the block into an error that names the file."""
        try:
            yield
        except Error:
            raise
        except self._failures as error:
            raise self._failure(name, error) from error

    def _failure(self, name: str, error: Exception) -> FileError:
        return FileError(f"Cannot read {self.describe(name)}: {error}")

    @contextlib.contextmanager
    def open(self, name: str) -> Iterator[BinaryIO]:
        """Open a file for reading. One that is not on this machine is read where it is, with no download."""
        self.require(name)
        with self.reading(name):
            self._require_same(name)
            with (self.root / name).open("rb") as file:
                yield file
            self._require_same(name)

    def text(self, name: str) -> str:
        with self.open(name) as file:
            if os.fstat(file.fileno()).st_size > _MAX_TEXT_BYTES:
                raise FileError(
                    f"{self.describe(name)} is over the limit of {_MAX_TEXT_BYTES >> 20} MiB for a text file"
                )
            data = file.read()
        refuse_pointer(self.describe(name), data)
        try:
            return data.decode("utf-8-sig").replace("\r\n", "\n")
        except UnicodeError as error:
            raise FileError(f"{self.describe(name)} is not UTF-8: {error}") from error

    def json(self, name: str) -> object:
        text = self.text(name)
        try:
            return json.loads(text)
        except (ValueError, RecursionError) as error:
            raise FileError(f"{self.describe(name)} is not valid JSON: {error}") from error

    def settings(self, name: str, optional: bool = False) -> Settings:
        """Read a JSON file. With `optional`, one that is missing has no settings."""
        if optional and not self.has(name):
            return Settings(self.describe(name), {})
        return Settings(self.describe(name), self.json(name))
