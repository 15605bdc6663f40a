"""From a prompt's text and its images to token ids, with the spans that the tower fills."""

import functools
import hashlib
import threading
import weakref
from collections import OrderedDict
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from gpuffn.checks import Array
from gpuffn.engine.images import ImageSpans, TileSpan
from gpuffn.errors import too_long
from gpuffn.models.base import Decoder
from gpuffn.models.vision import Tile, Tower
from gpuffn.text.image_parts import ImagePart, split_at_images
from gpuffn.text.pictures import Picture, content_digest
from gpuffn.text.tokenizer import Tokenizer, far_too_long

if TYPE_CHECKING:
    from PIL.Image import Image

_KNOWN_FILES = 1024
_ID_BITS = 32
"""A tile's identity stands among token ids in the cache's keys, so it is shifted past them all."""


class _Facts(NamedTuple):
    """All that a prompt needs of an image, until the tower runs."""

    digest: bytes
    height: int
    width: int


class SeenImage:
    """One image of a prompt. It holds each tile's pixels until the tower has read them, and can make them again."""

    def __init__(self, picture: Picture, tower: Tower, facts: _Facts) -> None:
        self._picture = picture
        self._tower = tower
        self._digest = facts.digest
        self._tiles: dict[int, Image] = {}
        self.layout = tower.layout(facts.height, facts.width)

    def cut(self, image: "Image") -> None:
        self._tiles = dict(enumerate(self._tower.tiles(image)))

    def _read_pixels(self, index: int) -> Array:
        if index not in self._tiles:
            self.cut(self._picture.pixels())
        return self._tower.pixel_format.normalized(self._tiles.pop(index))

    def span(self, index: int, tile: Tile, start: int) -> TileSpan:
        digest = hashlib.sha256(self._digest + index.to_bytes(4)).digest()
        return TileSpan(start, tile, int.from_bytes(digest) << _ID_BITS, functools.partial(self._read_pixels, index))


class ImagePrompts:
    def __init__(self, tower: Tower, decoder: Decoder, tokenizer: Tokenizer, context: int, tile_tokens: int) -> None:
        self._tower = tower
        self._decoder = decoder
        self._tokenizer = tokenizer
        self._context = context
        self._tile_tokens = tile_tokens
        token = tokenizer.core.token_to_id(tower.token)
        self._filler = token if token is not None and token < decoder.vocabulary else 0
        self._known: OrderedDict[tuple[bytes, bytes], _Facts] = OrderedDict()
        """A chat sends its files again at every turn. Those that were sound are not decoded again."""
        self._in_use: weakref.WeakValueDictionary[tuple[bytes, bytes], Picture] = weakref.WeakValueDictionary()
        """Sequences that have the same file, such as the answers to one request, hold one copy of it."""
        self._lock = threading.Lock()

    def _seen(self, part: ImagePart, salt: bytes, runs_soon: bool) -> SeenImage:
        picture = part.picture()
        file_digest = picture.file_digest
        if file_digest and (facts := self._known.get((salt, file_digest))):
            with self._lock:
                return SeenImage(self._in_use.setdefault((salt, file_digest), picture), self._tower, facts)
        image = picture.pixels()
        facts = _Facts(content_digest(image), image.height, image.width)
        seen = SeenImage(picture, self._tower, facts)
        if runs_soon:
            seen.cut(image)
        if file_digest:
            with self._lock:
                self._known[salt, file_digest] = facts
                self._in_use[salt, file_digest] = picture
                if len(self._known) > _KNOWN_FILES:
                    self._known.popitem(last=False)
        return seen

    def encode(
        self, text: str, images: Sequence[ImagePart], salt: bytes, runs_soon: bool
    ) -> tuple[list[int], ImageSpans]:
        """`text` has a placeholder for each image. If it `runs_soon`, they are resized now, to spare the engine's thread."""
        ids: list[int] = []
        spans: list[TileSpan] = []
        unencoded = ""
        for piece in split_at_images(text, self._tower.marker, images):
            if isinstance(piece, str):
                unencoded += piece
                continue
            seen = self._seen(piece, salt, runs_soon)
            first_span = len(spans)
            for each in seen.layout:
                if isinstance(each, str):
                    unencoded += each
                    continue
                ids += self._tokenizer.ids_of(unencoded, self._context)
                unencoded = ""
                spans.append(seen.span(len(spans) - first_span, each, len(ids)))
                ids += [self._filler] * each.tokens
            if len(ids) > self._context:  # The later images are not even decoded.
                raise far_too_long(f"prompt, with the image {piece.name},", self._context)
            if (tokens := max(span.tile.tokens for span in spans[first_span:])) > self._tile_tokens:
                raise too_long(
                    f"{piece.name} takes {tokens:,} tokens, and the GPU's memory has room for an image of "
                    f"{self._tile_tokens:,}. Scale it down, or load the model with a context that holds it."
                )
        ids += self._tokenizer.ids_of(unencoded, self._context)
        return ids, ImageSpans(spans, self._decoder.sees_images_whole, self._decoder.has_grid_positions)
