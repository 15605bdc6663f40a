"""Pictures as people have them, checked and turned into RGB pixels."""

import binascii
import hashlib
import io
import os
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from gpuffn.checks import Array
from gpuffn.errors import ArgumentError, ArgumentTypeError

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PIXELS = 80_000_000
MAX_FILE_BYTES = 256 << 20
# Pillow reads many more formats, some of them by running other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_TURNS: dict[object, str] = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}
"""What sets a picture upright, for each of EXIF's orientations."""
_WIDE_MODES = ("I", "F")


def data_of_url(name: str, url: object) -> bytes:
    """Return the bytes of a `data:` URL. No other kind is taken, so that a message can never make gpuffn fetch one."""
    header, _, data = url.partition(",") if isinstance(url, str) else ("", "", "")
    if not (header.lower().startswith("data:") and header.lower().endswith(";base64")):
        raise ArgumentError(
            f"{name} must be a data: URL in base64, since no address or path is opened, got {url!r:.60}"
        )
    try:
        return binascii.a2b_base64(data)
    except ValueError as error:
        raise ArgumentError(f"{name} must be valid base64: {error}") from None


def _read_file(name: str, path: Path) -> bytes:
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ArgumentError(f"{name} cannot be read: {error.strerror}") from error
    if len(data) > MAX_FILE_BYTES:
        raise ArgumentError(f"{name} is over the limit of {MAX_FILE_BYTES >> 20} MiB")
    return data


def _are_pixels(array: Array) -> bool:
    return array.dtype == np.uint8 and array.ndim >= 2 and array.shape[2:] in ((), (3,), (4,))


def _upright(image: "Image") -> "Image":
    """Return a copy. Pillow's `exif_transpose` also writes the tags again, and fails on any that a camera got wrong."""
    from PIL import ExifTags, Image

    image.load()  # This already turns a TIFF.
    try:
        turn = _TURNS.get(image.getexif().get(ExifTags.Base.Orientation))
    except Exception:  # Viewers show a picture whose tags cannot be read as it is stored.
        turn = None
    return image.transpose(Image.Transpose[turn]) if turn else image.copy()


def _as_rgb(image: "Image") -> "Image":
    """Turn it upright, and show what is transparent on white, as transformers' processors do."""
    from PIL import Image

    upright = _upright(image)
    if upright.mode.startswith("I;16"):  # Pillow would clip these values, and not scale them.
        upright = Image.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
    if upright.has_transparency_data:
        upright = Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright.convert("RGBA"))
    return upright if upright.mode == "RGB" else upright.convert("RGB")


class Picture:
    """A copy of one image of a message. A file stays compressed until its pixels are needed."""

    def __init__(self, name: str, source: object) -> None:
        from PIL import Image

        self.name = name
        self._content: bytes | Image.Image
        if isinstance(source, Image.Image):
            self._content = self._decoded(source)
        elif isinstance(source, np.ndarray) and _are_pixels(source):
            self._content = self._decoded(Image.fromarray(source))
        elif isinstance(source, bytes | bytearray | memoryview):
            self._content = bytes(source)
        elif isinstance(source, os.PathLike):
            self.name = os.fspath(source)
            self._content = _read_file(self.name, Path(source))
        else:
            raise ArgumentTypeError(
                f"{name} must be a Pillow image, bytes or a Path, or uint8 [height, width, 3], got {source!r:.60}"
            )

    @property
    def file_digest(self) -> bytes | None:
        """A hash of its file, if it came as one."""
        return hashlib.sha256(self._content).digest() if isinstance(self._content, bytes) else None

    def pixels(self) -> "Image":
        return self._decoded(self._content) if isinstance(self._content, bytes) else self._content

    def _decoded(self, source: "bytes | Image") -> "Image":
        from PIL import Image, UnidentifiedImageError

        too_large = f"{self.name} must have from 1 to {MAX_PIXELS:,} pixels"
        try:
            image = Image.open(io.BytesIO(source), formats=_FORMATS) if isinstance(source, bytes) else source
            if 0 < image.width * image.height <= MAX_PIXELS and image.mode not in _WIDE_MODES:
                return _as_rgb(image)
        except UnidentifiedImageError:
            raise ArgumentError(f"{self.name} is not an image in one of the formats {', '.join(_FORMATS)}") from None
        except (Image.DecompressionBombError, Image.DecompressionBombWarning):
            raise ArgumentError(f"{too_large}, got more") from None
        except Exception as error:  # Pillow's decoders raise errors of many types.
            raise ArgumentError(f"{self.name} is a damaged image: {error}") from error
        if image.mode in _WIDE_MODES:
            raise ArgumentError(
                f"{self.name} has 32-bit or signed values, with no set white. Save it with 8 or 16 bits."
            )
        raise ArgumentError(f"{too_large}, got {image.width:,} × {image.height:,}")


def content_digest(image: "Image") -> bytes:
    """A hash of the pixels, which is the same whichever way the image came."""
    digest = hashlib.sha256(repr(image.size).encode())
    digest.update(image.tobytes())
    return digest.digest()
