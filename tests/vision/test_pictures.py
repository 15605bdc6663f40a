"""Pictures as people have them."""

import base64
import io
import struct
import zlib

import numpy as np
import pytest
import transformers
from PIL import Image

import gpuffn as gf
from gpuffn.text.image_parts import ImagePart
from gpuffn.text.pictures import Picture
from tests.support.towers.common import picture, user


def encoded(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def data_url(data):
    return "data:image/png;base64," + base64.b64encode(data).decode()


def with_alpha(image, mode="RGBA"):
    image = image.convert(mode)
    image.putalpha(picture(*image.size, seed=9).convert("L"))
    return image


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return encoded(BASE, "JPEG", exif=exif)


BASE = picture(61, 40)
FILES = {
    **{f"JPEG turned {orientation}": turned(orientation) for orientation in range(1, 9)},
    "progressive JPEG": encoded(BASE, "JPEG", progressive=True),
    "CMYK": encoded(BASE.convert("CMYK"), "JPEG"),
    "grey": encoded(BASE.convert("L"), "JPEG"),
    "black and white": encoded(BASE.convert("1")),
    "alpha": encoded(with_alpha(BASE)),
    "grey with alpha": encoded(with_alpha(BASE, "LA")),
    "palette": encoded(BASE.convert("P")),
    "palette with a clear colour": encoded(BASE.quantize(8), transparency=3),
    "WebP with alpha": encoded(with_alpha(BASE), "WEBP"),
    "animated GIF": encoded(BASE, "GIF", save_all=True, append_images=[picture(61, 40, 1)]),
}


@pytest.mark.parametrize("variant", ["smolvlm", "gemma3"])
def test_every_kind_of_file_gives_the_processors_pixels(variant, seeing):
    folder, oracle = seeing(variant)
    model = gf.load(folder)
    for name, data in FILES.items():
        image = transformers.image_utils.load_image(base64.b64encode(data).decode()) if "turned" in name else None
        expected = oracle.inputs([user(image or Image.open(io.BytesIO(data)))])["pixel_values"]
        tiles = [span.read_pixels().transpose(2, 0, 1) for span in model.prepare([user(data)], {}).images.spans]
        np.testing.assert_allclose(tiles, expected.reshape(-1, *tiles[0].shape), atol=0.01, err_msg=name)


def test_sixteen_bits_of_grey_are_scaled():
    grey = np.asarray(BASE.convert("L"))
    data = encoded(Image.fromarray(grey.astype(np.uint16) * 257))
    assert (np.asarray(Picture("it", data).pixels()) == grey[..., None]).all()


@pytest.mark.filterwarnings("ignore::UserWarning:PIL")
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_faulty_tags_do_not_spoil_a_picture(kind):
    def pixels(exif):
        return np.asarray(Picture("it", encoded(BASE, kind, exif=b"Exif\0\0" + exif)).pixels())

    stored = np.asarray(Image.open(io.BytesIO(encoded(BASE, kind))))
    orientation = struct.pack("<HHI4s", 0x0112, 3, 1, b"\6")
    unit_as_text = struct.pack("<HHI4s", 0x0128, 2, 2, b"2")
    np.testing.assert_array_equal(
        pixels(b"II*\0\x08\0\0\0\2\0" + orientation + unit_as_text + bytes(4)), np.rot90(stored, -1)
    )
    np.testing.assert_array_equal(pixels(b"no tags at all"), stored)


def test_a_pillow_image_is_turned_and_copied():
    opened = Image.open(io.BytesIO(turned(6)))
    copy = Picture("it", opened)
    opened.paste("red", (0, 0, 61, 40))
    assert copy.pixels().tobytes() == Picture("it", turned(6)).pixels().tobytes()


def claiming(width, height):
    """A small PNG whose header claims this size."""
    data = encoded(BASE)
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("source", "message"),
    [
        (b"", "is not an image"),
        (b"<svg/>", "is not an image"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n", "is not an image"),
        (FILES["alpha"][:-300], "damaged"),
        (FILES["grey"][:-300], "damaged"),
        (claiming(9000, 9000), "80,000,000 pixels, got 9,000 × 9,000"),
        (claiming(10000, 10000), "80,000,000 pixels"),
        (claiming(100000, 100000), "80,000,000 pixels"),
        (Image.new("RGB", (0, 5)), "from 1 to"),
        (encoded(BASE.convert("F"), "TIFF"), "32-bit"),
        (BASE.convert("I"), "32-bit"),
        ("cat.png", "a Pillow image, bytes or a Path"),
    ],
    ids=range(12),
)
def test_a_bad_image_gets_a_clear_error(source, message):
    with pytest.raises(gf.Error, match=message):
        Picture("it", source).pixels()


@pytest.mark.filterwarnings("ignore::UserWarning:PIL")
def test_damage_anywhere_is_an_error_or_a_picture():
    rng = np.random.default_rng(0)
    errors = 0
    for data in FILES.values():
        for _ in range(20):
            damaged = bytearray(data)
            damaged[rng.integers(min(len(data), 400))] = rng.integers(256)
            try:
                assert Picture("it", damaged).pixels().mode == "RGB"
            except gf.ArgumentError:
                errors += 1
    assert errors > 20


def test_only_data_urls_are_read(tmp_path):
    (path := tmp_path / "cat.png").write_bytes(data := FILES["palette"])
    assert ImagePart("it", {"image_url": {"url": data_url(data)}}).picture().pixels().size == BASE.size
    for url in (str(path), path.as_uri(), "data:image/png,abc", None):
        with pytest.raises(gf.ArgumentError, match="must be a data: URL"):
            ImagePart("it", {"image_url": {"url": url}}).picture()
    with pytest.raises(gf.ArgumentError, match="cannot be read"):
        Picture("it", tmp_path / "dog.png")
