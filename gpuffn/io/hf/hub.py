"""A checkpoint's files in a repository on the Hugging Face Hub, all from one commit."""

import contextlib
import io
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import quote

import httpx2
import huggingface_hub as hub
from huggingface_hub import constants, errors, utils
from huggingface_hub.file_download import repo_folder_name

from gpuffn.errors import FileError
from gpuffn.io.files import DownloadError, Folder
from gpuffn.io.hf.hub_address import MAIN

FAILURES = httpx2.HTTPError, OSError, errors.HFValidationError
_COMMIT = re.compile("[0-9a-f]{40}")


def _request(method: Any, url: str, **headers: str) -> httpx2.Response:
    """A busy Hub is asked again, when it says. One that cannot be reached is not, since the cache may serve."""
    headers = utils.build_hf_headers() | {"accept-encoding": "identity"} | headers
    response = utils.http_backoff(
        method, url, max_retries=3, retry_on_exceptions=(), headers=headers, timeout=10, follow_redirects=True
    )
    utils.hf_raise_for_status(response)
    return response


class _RemoteFile(io.RawIOBase):
    """A file on the Hub, of which only the bytes that are read are downloaded."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._position = 0
        self._size = int(_request("HEAD", url).headers["content-length"])

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}
        self._position = origins[whence] + offset
        return self._position

    def readinto(self, buffer: Any, /) -> int:
        first = self._position
        stop = min(first + len(buffer), self._size)
        if first >= stop:
            return 0
        response = _request("GET", self._url, range=f"bytes={first}-{stop - 1}")
        data = response.content
        if response.status_code != httpx2.codes.PARTIAL_CONTENT:  # Some mirrors ignore the range.
            data = data[first:stop]
        memoryview(buffer)[: len(data)] = data
        self._position += len(data)
        return len(data)


def _cache(repo_id: str) -> Path:
    return Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=repo_id, repo_type="model"))


class Repository(Folder):
    """Each file is downloaded, into the Hub's cache, when it is first needed."""

    _failures = FAILURES

    def __init__(self, repo_id: str, revision: str, commit: str, names: Iterable[str], subfolder: str = "") -> None:
        """`names` are those of the files under `subfolder`, which is empty or ends in a slash."""
        super().__init__(_cache(repo_id) / "snapshots" / commit / subfolder)
        self._repo_id = repo_id
        self._revision = revision
        self._commit = commit
        self._names = frozenset(names)
        self._subfolder = subfolder

    def __str__(self) -> str:
        return self.describe("").removesuffix("/")

    def describe(self, name: str) -> str:
        return f"{self._repo_id}/{self._subfolder}{name}"

    def _within(self, path: str) -> "Repository":
        prefix = f"{path}/" if path else ""
        names = [name.removeprefix(prefix) for name in self._names if name.startswith(prefix)]
        return Repository(self._repo_id, self._revision, self._commit, names, self._subfolder + prefix)

    def locate(self, path: str) -> tuple["Repository", str]:
        """Give the folder that `path` names or lies in, and the file's name there if it is a file."""
        if not path or self._within(path).names():
            return self._within(path), ""
        self.require(path)
        parent, _, file = path.rpartition("/")
        return self._within(parent), file

    def names(self) -> list[str]:
        return sorted(self._names)

    def has(self, name: str) -> bool:
        return name in self._names

    def _failure(self, name: str, error: Exception) -> FileError:
        return DownloadError(f"Cannot fetch {self.describe(name)}: {error}")

    def fetch(self, names: Sequence[str]) -> None:
        missing = [name for name in names if not Folder.has(self, name)]
        for name in missing:
            self._download(name)
        if missing:  # Mark the commit as the latest, or pruning the cache would drop it.
            with contextlib.suppress(*FAILURES):
                hub.resolve_revision(self._repo_id, revision=self._revision)

    def _download(self, name: str) -> None:
        self.require(name)
        if not Folder.has(self, name):
            with self.reading(name):
                hub.hf_hub_download(self._repo_id, self._subfolder + name, revision=self._commit)

    def text(self, name: str) -> str:
        self._download(name)
        return super().text(name)

    @contextlib.contextmanager
    def open(self, name: str) -> Iterator[BinaryIO]:
        self.require(name)
        if Folder.has(self, name):
            with super().open(name) as file:
                yield file
        else:
            with self.reading(name):
                url = hub.hf_hub_url(self._repo_id, self._subfolder + name, revision=self._commit)
                yield _RemoteFile(url)  # type: ignore[misc]


def latest(repo_id: str, revision: str) -> Repository:
    """Ask the Hub for the revision's commit and its files."""
    utils.validate_repo_id(repo_id)
    url = f"{constants.ENDPOINT}/api/models/{repo_id}"
    if revision != MAIN:
        url += f"/revision/{quote(revision, safe='')}"
    response = _request("GET", url)
    try:
        info = response.json()
        if not _COMMIT.fullmatch(info["sha"]):  # It becomes the name of a folder.
            raise ValueError("sha is not a commit's hash")
        return Repository(repo_id, revision, info["sha"], [file["rfilename"] for file in info["siblings"]])
    except (ValueError, KeyError, TypeError) as error:  # A network's sign-in page may have answered.
        raise FileError("its answer is not a list of files") from error


def _files_under(folder: Path) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]


def cached(repo_id: str, revision: str) -> list[Repository]:
    """Give the revision's commits in the cache, the latest first. Some have only the few files that a plan read."""
    # The library's scan_cache_dir reads every cached model, and drops a whole repository for one ref with no snapshot.
    refs = _cache(repo_id) / "refs"
    heads = {name: (refs / name).read_text().strip() for name in _files_under(refs)}
    head = heads.get(revision, revision)
    snapshots = list(_cache(repo_id).glob("snapshots/*"))
    folders = [folder for folder in snapshots if folder.name.startswith(head)]
    if revision == MAIN:  # A commit that no branch or tag claims is taken for an earlier one of main.
        earlier = [folder for folder in snapshots if folder.name not in heads.values()]
        folders += sorted(earlier, key=lambda folder: folder.stat().st_mtime, reverse=True)
    return [Repository(repo_id, revision, folder.name, _files_under(folder)) for folder in folders]
