"""What the engine needs of a vision tower, which turns an image into tokens for a language model."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from gpuffn import nn
from gpuffn.checks import Array
from gpuffn.ops.attention import attention
from gpuffn.runtime.tensor import Tensor
from gpuffn.settings import Settings

if TYPE_CHECKING:
    from PIL.Image import Image

LANCZOS, BILINEAR, BICUBIC = 1, 2, 3  # These are Pillow's numbers.
MAX_SIDE = 1 << 14
"""No setting may ask for a larger tile."""


class Tile(NamedTuple):
    """A part of an image that goes through the tower by itself. It has a size in pixels, and one in tokens."""

    height: int
    width: int
    rows: int
    columns: int

    @property
    def tokens(self) -> int:
        return self.rows * self.columns


@dataclass(frozen=True)
class PixelFormat:
    """How a processor resizes an image, and what it makes of the values from 0 to 255."""

    resample: int
    scale: float
    mean: tuple[float, ...]
    deviation: tuple[float, ...]

    def resized(self, image: "Image", height: int, width: int) -> "Image":
        return image.resize((width, height), self.resample)

    def normalized(self, image: "Image") -> Array:
        """Return float32 [height, width, 3]."""
        values: Array = np.asarray(image, np.float32) * np.float32(self.scale)
        values -= self.mean
        values /= self.deviation
        return values


def read_pixel_format(processor: Settings, resample: int) -> PixelFormat:
    """`resample` is the processor's own default."""
    processor.require("do_resize", True)
    processor = processor.with_defaults(image_mean=[0.5] * 3, image_std=[0.5] * 3)
    if not processor.get("do_normalize", True):
        processor = processor.updated({"image_mean": [0] * 3, "image_std": [1] * 3})
    return PixelFormat(
        resample=processor.integer("resample", resample, 0, 5),
        scale=processor.real("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 1.0,
        mean=tuple(processor.items("image_mean", (int, float), 3)),
        deviation=tuple(processor.items("image_std", (int, float), 3)),
    )


def mmproj_processor(keys: Settings) -> dict[str, Any]:
    """The settings of a processor that every mmproj has."""
    return {"image_mean": keys.get("image_mean"), "image_std": keys.get("image_std")}


class Tower(nn.Module, ABC):
    """A subclass is built from a config, sets the next four attributes, and writes the abstract methods."""

    marker: str
    """What the model's chat template writes for an image."""
    token: str
    """The token whose id an image's positions have. Its embedding is not used."""
    output_size: int
    pixel_format: PixelFormat

    @abstractmethod
    def layout(self, height: int, width: int) -> list[str | Tile]:
        """The text and the tiles that stand in the prompt for an image of this size."""

    @abstractmethod
    def largest_tile(self, tokens: int) -> Tile:
        """The tile that needs the most memory, among those of up to about `tokens`."""

    @abstractmethod
    def __call__(self, pixels: Tensor) -> Tensor:
        """From one tile, as normalized [height, width, 3], to its embeddings, [tokens, output size].

        It is recorded once for each size of tile, so it may depend only on that size and on tensors.
        """

    def tiles(self, image: "Image") -> list["Image"]:
        """The pixels of each tile of the layout. By default each is the whole image, resized."""
        tiles = (each for each in self.layout(image.height, image.width) if isinstance(each, Tile))
        return [self.pixel_format.resized(image, tile.height, tile.width) for tile in tiles]


def squares(x: Tensor, side: int) -> Tensor:
    """Cut [height, width, channels] into [rows, columns, side, side, channels]. What is left at the edges is dropped."""
    rows = x.shape[0] // side
    columns = x.shape[1] // side
    return x[: rows * side, : columns * side].reshape(rows, side, columns, side, -1).transpose(0, 2, 1, 3, 4)


def full_attention(queries: Tensor, keys: Tensor, values: Tensor, scale: float | None = None) -> Tensor:
    """Every patch attends to all. From operands of [patches, heads, size] to [patches, heads · size]."""
    by_head = (each.transpose(1, 0, 2) for each in (queries, keys, values))
    return attention(*by_head, scale=scale).transpose(1, 0, 2).reshape(len(queries), -1)
