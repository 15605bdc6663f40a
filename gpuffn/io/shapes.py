"""The sizes that a checkpoint's tensors show."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from gpuffn.errors import FileError, UnsupportedError
from gpuffn.formats.table import FORMATS
from gpuffn.io.tensors import StoredTensor
from gpuffn.kernels.operands import MAX_COLUMNS


@dataclass(frozen=True)
class Shapes:
    """A checkpoint's tensors, by their names within the model. Files often lack the settings for their sizes."""

    origin: str
    tensors: Mapping[str, StoredTensor]
    is_gguf: bool = False
    is_reordered: bool = False
    """Its rows are in the `orders` of the family's GGUF table."""

    def has(self, name: str) -> bool:
        """Whether there is a tensor of this name."""
        return name in self.tensors

    def of(self, name: str, *pattern: int | None) -> tuple[int, ...]:
        """The shape of a tensor, which must be there and fit `pattern`. In that, None stands for any size."""
        return self.tensor(name, *pattern).shape

    def tensor(self, name: str, *pattern: int | None) -> StoredTensor:
        """The tensor itself, checked as by `of`."""
        if name not in self.tensors:
            raise FileError(f"{self.origin} lacks the tensor {name}")
        found = self.tensors[name]
        if found.dtype not in FORMATS:
            raise UnsupportedError(
                f"{self.origin}: {found.name} has the dtype {found.dtype}, not one of {', '.join(FORMATS)}"
            )
        if self.is_gguf and len(pattern) == 2 and len(found.shape) == 1:  # GGUF keeps a matrix of one row as a vector.
            found = replace(found, shape=(1, *found.shape))
        shape = found.shape
        fits = len(shape) == len(pattern) and all(size in (None, got) for size, got in zip(pattern, shape, strict=True))
        if not fits or 0 in shape:
            raise FileError(f"{self.origin}: {found.name} has shape {shape}, and the settings call for {pattern}")
        if shape and shape[-1] > MAX_COLUMNS:
            raise UnsupportedError(
                f"{self.origin}: {found.name} has rows of {shape[-1]:,}, over the limit of {MAX_COLUMNS:,}"
            )
        return found
