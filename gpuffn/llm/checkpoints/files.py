"""Where a checkpoint's files are: in a folder, or in a repository on the Hugging Face Hub."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import BinaryIO

from gpuffn.errors import Error, FileError, MissingFileError
from gpuffn.llm.checkpoints.settings import Settings

_LFS_POINTER = b"version https://git-lfs"
_MAX_TEXT_BYTES = 256 << 20


def refuse_pointer(name: str, start: bytes) -> None:
    if start.startswith(_LFS_POINTER):
        raise FileError(f"{name} is a Git LFS pointer, not the file itself: run `git lfs pull`, or download the file")


class Folder:
    _verb = "read"
    _failures: tuple[type[Exception], ...] = (OSError,)

    def __init__(self, root: Path) -> None:
        self.root = root.absolute()

    def __str__(self) -> str:
        return str(self.root)

    def describe(self, name: str) -> str:
        return str(self.root / name)

    def names(self) -> list[str]:
        with self.reading(""):
            return sorted(path.name for path in self.root.iterdir())

    def has(self, name: str) -> bool:
        return os.path.isfile(self.root / name)  # noqa: PTH113 (Path.is_file raises on a name that is too long)

    def is_local(self, name: str) -> bool:
        return True

    def require(self, name: str) -> None:
        # Names also come from inside a checkpoint, which must not reach other files.
        if ".." in PureWindowsPath(name).parts or PureWindowsPath(name).anchor or PurePosixPath(name).anchor:
            raise FileError(f"{self} names a file outside itself, {name!r}")
        if not self.has(name):
            raise MissingFileError(f"{self.describe(name)} is missing")

    def path(self, name: str) -> Path:
        self.require(name)
        return self.root / name

    @contextlib.contextmanager
    def reading(self, name: str) -> Iterator[None]:
        try:
            yield
        except Error:
            raise
        except self._failures as error:
            raise FileError(f"Cannot {self._verb} {self.describe(name)}: {error}") from error

    @contextlib.contextmanager
    def open(self, name: str) -> Iterator[BinaryIO]:
        """For reading a header: a file that is not on this machine stays where it is."""
        with self.reading(name), self.path(name).open("rb") as file:
            yield file

    def text(self, name: str) -> str:
        with self.reading(name), self.path(name).open("rb") as file:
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

    def settings(self, name: str, optional: bool = False) -> Settings:
        if optional and not self.has(name):
            return Settings(self.describe(name), {})
        text = self.text(name)
        try:
            values = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise FileError(f"{self.describe(name)} is not valid JSON: {error}") from error
        return Settings(self.describe(name), values)


class Repository(Folder):
    """A Hub repository. Each file is downloaded, into the Hub's cache, when it is first needed."""

    _verb = "fetch"

    def __init__(self, repo_id: str) -> None:
        import httpx2
        import huggingface_hub as hub
        from huggingface_hub import constants, errors

        self.repo_id = repo_id
        self._failures = httpx2.HTTPError, OSError
        cache = Path(constants.HF_HUB_CACHE) / f"models--{repo_id.replace('/', '--')}"
        try:
            info = hub.model_info(repo_id, timeout=10)
            revision, self._names = info.sha, [file.rfilename for file in info.siblings or []]
            super().__init__(cache / "snapshots" / str(revision))
        except (*self._failures, errors.HFValidationError) as error:
            reference = cache / "refs" / "main"
            if not reference.is_file():
                reason = str(error).strip().splitlines()[0] if str(error).strip() else type(error).__name__
                raise MissingFileError(
                    f"{repo_id} is not a file or a folder, is not in the Hub cache, and the Hub did not give it: {reason}"
                ) from error
            super().__init__(cache / "snapshots" / reference.read_text().strip())
            self._names = [path.relative_to(self.root).as_posix() for path in self.root.rglob("*") if path.is_file()]

    def __str__(self) -> str:
        return self.repo_id

    def describe(self, name: str) -> str:
        return f"{self.repo_id}/{name}"

    def names(self) -> list[str]:
        return sorted(self._names)

    def has(self, name: str) -> bool:
        return name in self._names

    def is_local(self, name: str) -> bool:
        return super().has(name)

    def path(self, name: str) -> Path:
        from huggingface_hub import hf_hub_download

        path = super().path(name)
        with self.reading(name):
            return path if self.is_local(name) else Path(hf_hub_download(self.repo_id, name))

    @contextlib.contextmanager
    def open(self, name: str) -> Iterator[BinaryIO]:
        from huggingface_hub import HfFileSystem

        self.require(name)
        local = self.is_local(name)
        with (
            self.reading(name),
            self.path(name).open("rb") if local else HfFileSystem().open(self.describe(name)) as file,
        ):
            yield file
