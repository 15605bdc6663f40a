"""SmolVLM's tower. It sees an image as a grid of square tiles and then whole, and its text model is a Llama."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from gpuffn import nn
from gpuffn.errors import FileError
from gpuffn.io.shapes import Shapes
from gpuffn.io.tensors import Tensors, renamed
from gpuffn.io.vision import TowerFamily
from gpuffn.models.siglip import Siglip, SiglipConfig, siglip_config, siglip_from_mmproj, siglip_from_safetensors
from gpuffn.models.vision import LANCZOS, PixelFormat, Tile, Tower, mmproj_processor, read_pixel_format, squares
from gpuffn.runtime.tensor import Tensor
from gpuffn.settings import Settings

if TYPE_CHECKING:
    from PIL.Image import Image

_AROUND = "<fake_token_around_image>"
_LONGEST_EDGE = 4096  # The processor allows no more, whatever its settings say.


@dataclass(frozen=True, kw_only=True)
class SmolVLMConfig:
    siglip: SiglipConfig
    scale_factor: int
    """A token stands for a square with this many patches along a side."""
    output_size: int
    longest_edge: int
    do_image_splitting: bool
    pixel_format: PixelFormat


def smolvlm_config(settings: Settings, shapes: Shapes) -> SmolVLMConfig:
    siglip = siglip_config(
        settings.section("vision_config").with_defaults(num_attention_heads=16, patch_size=32), shapes
    )
    processor = settings.section("image_processor")
    processor.section("max_image_size").require("longest_edge", siglip.image_size)
    scale_factor = settings.integer("scale_factor", 2)
    if siglip.side % scale_factor:
        raise FileError(f"{settings.origin}: scale_factor must divide {siglip.side} patches, got {scale_factor}")
    return SmolVLMConfig(
        siglip=siglip,
        scale_factor=scale_factor,
        output_size=shapes.of("projection.weight", None, None)[0],
        longest_edge=processor.section("size").integer("longest_edge", 4 * siglip.image_size, maximum=_LONGEST_EDGE),
        do_image_splitting=bool(processor.get("do_image_splitting", True)),
        pixel_format=read_pixel_format(processor, LANCZOS),
    )


def _with_longer_side(height: int, width: int, length: int) -> tuple[int, int]:
    """Scale a size so that its longer side has this length. The shorter one is rounded down, as the processor does."""
    ratio = width / height
    return (int(length / ratio), length) if width >= height else (length, int(length * ratio))


class SmolVLMTower(Tower):
    marker = "<image>"
    token = "<image>"

    def __init__(self, config: SmolVLMConfig) -> None:
        self.config = config
        self.output_size = config.output_size
        self.pixel_format = config.pixel_format
        self.siglip = Siglip(config.siglip)
        merged_size = config.siglip.hidden_size * config.scale_factor**2
        self.projection = nn.Linear(merged_size, config.output_size, bias=False, label="vision_projection")
        tokens_a_side = config.siglip.side // config.scale_factor
        self.tile = Tile(config.siglip.image_size, config.siglip.image_size, tokens_a_side, tokens_a_side)

    def _scaled_size(self, height: int, width: int) -> tuple[int, int]:
        """Every image is first scaled to one length, with its shorter side even."""
        longest = self.config.longest_edge
        shorter = min(_with_longer_side(height, width, longest))
        shorter = max(1, shorter + shorter % 2)
        return (shorter, longest) if width >= height else (longest, shorter)

    def _grid(self, height: int, width: int) -> tuple[int, int]:
        """Count the rows and the columns of tiles. The scaled image is stretched to fill them."""
        if not self.config.do_image_splitting:
            return 1, 1
        side = self.tile.width
        scaled = self._scaled_size(height, width)
        stretched = _with_longer_side(*scaled, math.ceil(max(scaled) / side) * side)
        return max(1, math.ceil(stretched[0] / side)), max(1, math.ceil(stretched[1] / side))

    def layout(self, height: int, width: int) -> list[str | Tile]:
        rows, columns = self._grid(height, width)
        layout: list[str | Tile] = []
        if rows * columns > 1:
            for row in range(1, rows + 1):
                for column in range(1, columns + 1):
                    layout += [f"{_AROUND}<row_{row}_col_{column}>", self.tile]
                layout.append("\n")
            layout.append("\n")
        return [*layout, f"{_AROUND}<global-img>", self.tile, _AROUND]

    def tiles(self, image: "Image") -> list["Image"]:
        side = self.tile.width
        rows, columns = self._grid(image.height, image.width)
        image = self.pixel_format.resized(image, *self._scaled_size(image.height, image.width))
        image = self.pixel_format.resized(image, rows * side, columns * side)
        if rows * columns == 1:
            return [image]
        corners = [(left, top) for top in range(0, image.height, side) for left in range(0, image.width, side)]
        crops = [image.crop((left, top, left + side, top + side)) for left, top in corners]
        return [*crops, self.pixel_format.resized(image, side, side)]

    def largest_tile(self, tokens: int) -> Tile:
        return self.tile

    def __call__(self, pixels: Tensor) -> Tensor:
        merged = squares(self.siglip(pixels), self.config.scale_factor).reshape(self.tile.tokens, -1)
        return self.projection(merged)


def _from_safetensors(tensors: Tensors) -> Tensors:
    return renamed(siglip_from_safetensors(tensors), {r"^model\.connector\.modality_projection\.proj": "projection"})


def _from_mmproj(keys: Settings, tensors: Tensors) -> tuple[dict[str, Any], Tensors]:
    vision_config, tensors = siglip_from_mmproj(keys, tensors)
    settings = {
        "vision_config": vision_config,
        "scale_factor": keys.integer("projector.scale_factor"),
        "image_processor": mmproj_processor(keys) | {"size": {"longest_edge": keys.get("preproc_image_size")}},
    }
    return settings, renamed(tensors, {r"^mm\.model\.fc": "projection"})


TOWERS = [
    TowerFamily(
        model_types=("idefics3", "smolvlm"),
        text_types=("llama",),
        projector="idefics3",
        read_config=smolvlm_config,
        tower=SmolVLMTower,
        from_safetensors=_from_safetensors,
        from_mmproj=_from_mmproj,
    )
]
