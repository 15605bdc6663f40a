"""A checkpoint's settings, read by type. A fault names the file and the key."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from gpuffn.errors import FileError, UnsupportedError


class Settings:
    """A file's settings, read by type. A value of the wrong type is an error that names the file and the key."""

    def __init__(self, origin: str, values: object) -> None:
        if not isinstance(values, Mapping):
            raise FileError(f"{origin}: expected a mapping of settings, got {values!r:.60}")
        self.origin = origin
        self.values: Mapping[str, Any] = values

    def get(self, key: str, default: Any = None) -> Any:
        return default if (value := self.values.get(key)) is None else value

    def _fault(self, key: str, needs: str) -> FileError:
        got = f"got {self.values[key]!r:.60}" if key in self.values else "and is missing"
        return FileError(f"{self.origin}: {key} must be {needs}, {got}")

    def integer(self, key: str, default: int | None = None, minimum: int = 1, maximum: int = 2**31) -> int:
        value = self.get(key, default)
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if isinstance(value, bool) or not isinstance(value, int) or not minimum <= value <= maximum:
            raise self._fault(key, f"an integer from {minimum} to {maximum}")
        return value

    def real(self, key: str, default: float | None = None, zero: bool = False) -> float:
        value = self.get(key, default)
        if not isinstance(value, int | float) or not (1e-30 <= value <= 1e30 or (zero and value == 0)):
            raise self._fault(key, "a number above 0")
        return float(value)

    def text(self, key: str, default: str | None = None) -> str:
        if not isinstance(value := self.get(key, default), str):
            raise self._fault(key, "text")
        return value

    def items(self, key: str, kind: type | tuple[type, ...], count: int | None = None) -> list[Any]:
        values = self.get(key)
        if not isinstance(values, list) or count not in (None, len(values)):
            raise self._fault(key, "a list" if count is None else f"a list of {count}")
        if not all(isinstance(item, kind) and (not isinstance(item, float) or not math.isnan(item)) for item in values):
            raise self._fault(key, "a list of another type")
        return values

    def listed(self, key: str, kind: type) -> list[Any]:
        """For a setting that may be absent, one value, or a list."""
        value = self.get(key, [])
        return self.updated({key: value if isinstance(value, list) else [value]}).items(key, kind)

    def section(self, key: str) -> "Settings":
        return Settings(f"{self.origin}: {key}", self.get(key, {}))

    def with_defaults(self, **defaults: object) -> "Settings":
        return Settings(self.origin, {**defaults, **self.values})

    def updated(self, values: Mapping[str, object]) -> "Settings":
        return Settings(self.origin, {**self.values, **values})

    def require_known(self, known: Collection[str]) -> None:
        """For a section in which any setting may change the maths."""
        for key in self.values.keys() - known:
            self.require(key)

    def require(self, key: str, *implemented: object) -> None:
        """Refuse a setting that would change the maths. One that is absent changes nothing."""
        if (value := self.get(key)) is not None and value not in implemented:
            raise UnsupportedError(f"{self.origin}: {key} = {value!r:.200} is not implemented")
