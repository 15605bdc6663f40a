"""Where gpuffn's own files are."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel has the shaders inside the package; a checkout has them beside it.
SHADERS = _PACKAGE / "shaders" if (_PACKAGE / "shaders").is_dir() else _PACKAGE.parent / "shaders"
