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
import wgpu

from gpuffn.errors import FileError
from gpuffn.runtime.adapters import AdapterInfo


@functools.cache
def version() -> str:
    return importlib.metadata.version("gpuffn")


class AdapterCache:
    """One JSON object for each topic, by adapter, driver, features and version."""

    def __init__(self, info: AdapterInfo, features: Iterable[str]) -> None:
        self._identity = [info.name, info.driver, sorted(features), wgpu.__version__]
        self._topics: dict[str, dict[str, object]] = {}

    def path(self, topic: str) -> Path:
        folder = os.environ.get("GPUFFN_CACHE_DIR") or platformdirs.user_cache_dir("gpuffn", appauthor=False)
        digest = hashlib.sha256(json.dumps([*self._identity, version()]).encode()).hexdigest()
        return Path(folder, f"{topic}-{digest[:16]}.json")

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
        self._topics[topic], path = dict(values), self.path(topic)
        draft = path.with_suffix(f".{uuid.uuid4().hex}")  # another process may be reading the file
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            draft.write_text(json.dumps(values, indent=2))
            draft.replace(path)
        except OSError as error:
            raise FileError(f"Cannot write {path}: {error}. Set GPUFFN_CACHE_DIR to another folder.") from error
        return path
