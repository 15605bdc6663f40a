"""What has been found out about an adapter, kept between runs. A missing or damaged file only means finding out again."""

import functools
import hashlib
import importlib.metadata
import json
import os
import uuid
from collections.abc import Iterable, Mapping
from pathlib import Path

import platformdirs

from gpuffn.errors import FileError
from gpuffn.runtime.adapter_info import AdapterInfo


@functools.cache
def version() -> str:
    return importlib.metadata.version("gpuffn")


def cache_folder() -> Path:
    return Path(os.environ.get("GPUFFN_CACHE_DIR") or platformdirs.user_cache_dir("gpuffn", appauthor=False))


def replace_file(path: Path, data: bytes) -> None:
    """Replace a file in one step, since another process may be reading it."""
    draft = path.with_suffix(f".{uuid.uuid4().hex}")
    path.parent.mkdir(parents=True, exist_ok=True)
    draft.write_bytes(data)
    draft.replace(path)


class AdapterCache:
    """It keeps one JSON object for each topic, for one adapter, driver, set of features and version of gpuffn."""

    def __init__(self, info: AdapterInfo, features: Iterable[str], implementation: str) -> None:
        """`implementation` is the name and the version of what compiles the shaders."""
        self._identity = [info.name, info.driver, sorted(features), implementation]
        self._topics: dict[str, dict[str, object]] = {}
        self.writes = 0
        """The number of writes so far. Each write may change the schedules that ops choose."""

    def path(self, topic: str) -> Path:
        digest = hashlib.sha256(json.dumps([*self._identity, version()]).encode()).hexdigest()
        return cache_folder() / f"{topic}-{digest[:16]}.json"

    def read(self, topic: str) -> Mapping[str, object]:
        if topic not in self._topics:
            try:
                found = json.loads(self.path(topic).read_bytes())
            except (OSError, ValueError, RecursionError):
                found = {}
            self._topics[topic] = found if isinstance(found, dict) else {}
        return self._topics[topic]

    def write(self, topic: str, values: Mapping[str, object]) -> Path:
        """Replace a topic. This process keeps the values even if the file cannot be written."""
        self._topics[topic] = dict(values)
        self.writes += 1
        path = self.path(topic)
        try:
            replace_file(path, json.dumps(values, indent=2).encode())
        except OSError as error:
            raise FileError(f"Cannot write {path}: {error}. Set GPUFFN_CACHE_DIR to another folder.") from error
        return path
