"""Images within messages. Each goes through the template as a placeholder, which is a word that nobody can guess."""

import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from gpuffn.errors import ArgumentError
from gpuffn.text.pictures import Picture, data_of_url

_SECRET = secrets.token_hex(8)
_PLACEHOLDER = re.compile(rf"({_SECRET}[0-9]+x)")
_IMAGE_TYPES = ("image", "image_url", "input_image")


class ImagePart(NamedTuple):
    name: str
    """It says where the part is, for errors."""
    part: Mapping[str, Any]

    def picture(self) -> Picture:
        image = self.part.get("image")
        if image is not None:
            return image if isinstance(image, Picture) else Picture(self.name, image)
        url = self.part.get("image_url") or self.part.get("url")
        return Picture(self.name, data_of_url(self.name, url.get("url") if isinstance(url, Mapping) else url))


def user_message(text: str, images: Sequence[object]) -> dict[str, Any]:
    """The images come before the text, as most models were trained."""
    parts = [{"type": "image", "image": image} for image in images]
    return {"role": "user", "content": [*parts, {"type": "text", "text": text}] if parts else text}


def is_image(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") in _IMAGE_TYPES


def with_placeholders(messages: Any) -> tuple[Any, list[ImagePart]]:
    """Take the images out of some messages, which have not been checked yet."""
    images: list[ImagePart] = []
    replaced = []
    for index, message in enumerate(messages):
        content = message.get("content") if isinstance(message, Mapping) else None
        if isinstance(content, list) and any(map(is_image, content)):
            parts = []
            for place, part in enumerate(content):
                if is_image(part):
                    parts.append({"type": "text", "text": f"{_SECRET}{len(images)}x"})
                    images.append(ImagePart(f"messages[{index}]['content'][{place}]", part))
                else:
                    parts.append(part)
            message = {**message, "content": parts}
        replaced.append(message)
    return replaced, images


def has_placeholder(text: str) -> bool:
    return _SECRET in text


def as_parts(text: str) -> list[dict[str, str]]:
    """Return a content as a template expects it. Each image is followed by its placeholder, which says which it is."""
    parts = []
    for piece in _PLACEHOLDER.split(text):
        if has_placeholder(piece):
            parts.append({"type": "image"})
        if piece or not text:
            parts.append({"type": "text", "text": piece})
    return parts


def split_at_images(prompt: str, marker: str, images: Sequence[ImagePart]) -> list[str | ImagePart]:
    """Return a prompt's texts and its images, in order. `marker` is what the template writes for an image, if it does."""
    prompt = re.sub(rf"{re.escape(marker)}(\s*){_PLACEHOLDER.pattern}", r"\2\1", prompt)
    pieces: list[str | ImagePart] = []
    missing = dict(enumerate(images))
    for piece in _PLACEHOLDER.split(prompt):
        if has_placeholder(piece):
            index = int(piece[len(_SECRET) : -1])
            missing.pop(index, None)
            pieces.append(images[index])
        else:
            pieces.append(piece)
    if missing:
        raise ArgumentError(f"The chat template leaves out the image {next(iter(missing.values())).name}")
    return pieces
