"""A chat template that the user gives by its name, its file or its text."""

import contextlib
import os
from pathlib import Path

from gpuffn.errors import ArgumentError, ArgumentTypeError, FileError, MissingFileError
from gpuffn.io.files import Folder
from gpuffn.text.named_templates import NAMED_TEMPLATES
from gpuffn.text.tokenizer import Tokenizer

_TRIAL_CHAT = [{"role": "user", "content": "?"}]
_TRIAL_TOOL = {"name": "f", "description": "?", "parameters": {"type": "object", "properties": {}}}


def _has_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text


def _read_file(given: str | os.PathLike[str]) -> str:
    path = Path(os.path.expanduser(given))  # noqa: PTH111 (Path's raises on an unknown user)
    folder = Folder(path.parent)
    if not folder.has(path.name):
        raise MissingFileError(
            f"chat_template must be a name ({', '.join(NAMED_TEMPLATES)}), a file that exists, "
            f"or the text of a Jinja template, got {os.fspath(given)!r:.200}"
        )
    if path.suffix == ".json":  # This is tokenizer_config.json or chat_template.json.
        return folder.settings(path.name).text("chat_template")
    return folder.text(path.name)


def read_template(given: str | os.PathLike[str]) -> str:
    """Give the text of the template that a name, a path or a text stands for."""
    if not isinstance(given, str | os.PathLike):
        raise ArgumentTypeError(f"chat_template must be a name, a path or text, got {given!r:.60}")
    if isinstance(given, str) and given in NAMED_TEMPLATES:
        return NAMED_TEMPLATES[given]
    if isinstance(given, str) and _has_jinja(given):
        text = given.removeprefix("\ufeff").replace("\r\n", "\n")
    else:
        text = _read_file(given)
    if not _has_jinja(text) or "messages" not in text:
        raise ArgumentError(f"chat_template must be a Jinja template that reads messages, got {text!r:.60}")
    return text


def require_rendering(tokenizer: Tokenizer) -> None:
    """A server should fail as it starts, and not at its first request."""
    with contextlib.suppress(ArgumentError, FileError):  # A template for tool use may render only with tools.
        tokenizer.encode_chat(_TRIAL_CHAT, tools=[{"type": "function", "function": _TRIAL_TOOL}])
        return
    try:
        with contextlib.suppress(ArgumentError):  # A sound template may refuse the trial on purpose.
            tokenizer.encode_chat(_TRIAL_CHAT)
    except FileError as error:
        raise ArgumentError(f"chat_template cannot be used with {error}") from error
