"""Where `gpuffn tune` keeps its choices. They are a cache: without them, or if they are damaged, the defaults apply."""

import hashlib
import importlib.metadata
import json
import os
from collections.abc import Mapping
from pathlib import Path

import platformdirs

from gpuffn.errors import FileError
from gpuffn.runtime.device import Device


def _folder() -> Path:
    return Path(os.environ.get("GPUFFN_CACHE_DIR") or platformdirs.user_cache_dir("gpuffn", appauthor=False))


def tuning_path(device: Device) -> Path:
    versions = [importlib.metadata.version(package) for package in ("gpuffn", "wgpu")]
    identity = json.dumps([device.info.name, device.info.driver, sorted(device.features), *versions])
    return _folder() / f"tuning-{hashlib.sha256(identity.encode()).hexdigest()[:16]}.json"


def tuned_choices(device: Device) -> Mapping[str, object]:
    """A recipe's name for each class of problem."""
    if "tuning" not in device.cache:
        try:
            choices = json.loads(tuning_path(device).read_bytes()) if _folder().is_dir() else {}
        except (OSError, ValueError, RecursionError, importlib.metadata.PackageNotFoundError):
            choices = {}
        device.cache["tuning"] = choices if isinstance(choices, dict) else {}
    return device.cache["tuning"]  # type: ignore[no-any-return]


def save_choices(device: Device, choices: Mapping[str, str]) -> Path:
    path = tuning_path(device)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(choices, indent=2))
    except OSError as error:
        raise FileError(f"Cannot write {path}: {error}. Set GPUFFN_CACHE_DIR to another folder.") from error
    device.cache["tuning"] = dict(choices)
    return path
