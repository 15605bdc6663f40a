"""The name under which a model is served."""

import os
import re
from pathlib import Path

from gpuffn.io.checkpoint import Checkpoint
from gpuffn.io.gguf.checkpoint import GGUFCheckpoint

_MEANINGLESS = re.compile(
    r"(sha256[-:])?[0-9a-f]{32,}|(ggml-)?model([-.].*)?|config\.json|snapshots|blobs|", re.IGNORECASE
)


def known_name(source: str, checkpoint: Checkpoint) -> str:
    """One that a person would know: never a hash or a generic file name, and never a whole path."""
    if not os.path.exists(path := os.path.expanduser(source)):  # noqa: PTH110, PTH111 (a Hub id is no path)
        return source
    *folders, last = Path(os.path.abspath(path)).parts  # noqa: PTH100 (a link's own name says more than its target's)
    is_gguf = isinstance(checkpoint, GGUFCheckpoint)
    own = re.sub(r"(-\d{5}-of-\d{5})?\.(gguf|safetensors)$", "", last, flags=re.IGNORECASE)
    given = checkpoint.header.metadata.get("general.name") if isinstance(checkpoint, GGUFCheckpoint) else None
    repositories = ["/".join(each.split("--")[1:]) for each in folders if each.startswith("models--")]
    names = [own, *repositories, *([str(given or ""), checkpoint.model_type] if is_gguf else reversed(folders[1:]))]
    return next((name for name in names if not _MEANINGLESS.fullmatch(name)), checkpoint.model_type)
