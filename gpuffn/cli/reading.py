"""What the user types or pipes."""

import os
import stat
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gpuffn.errors import ArgumentError

_MAX_BYTES = 32 << 20
_QUOTES = '"""'


def _decoded(data: bytes, name: str = "Standard input") -> str:
    if len(data) > _MAX_BYTES:
        raise ArgumentError(f"{name} is over the limit of {_MAX_BYTES >> 20} MiB")
    try:
        return data.decode("utf-8-sig").replace("\r\n", "\n").removesuffix("\n")
    except UnicodeError as error:
        raise ArgumentError(f"{name} is not UTF-8: {error}") from error


def file_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return _decoded(file.read(_MAX_BYTES + 1), str(path))
    except OSError as error:
        raise ArgumentError(f"{path} cannot be read: {error.strerror}") from error


def piped_text(is_needed: bool) -> str:
    """Beside a prompt, only a pipe or a file is read. A parent process may leave a socket there that it never closes."""
    if sys.stdin is None or sys.stdin.isatty():
        return ""
    if not is_needed and not (sys.stdin.seekable() or stat.S_ISFIFO(os.fstat(sys.stdin.fileno()).st_mode)):
        return ""
    return _decoded(sys.stdin.buffer.read(_MAX_BYTES + 1))


def _piped_line(prompt: str) -> str:
    if not (line := sys.stdin.buffer.readline(_MAX_BYTES + 1)):
        raise EOFError
    return _decoded(line)


def _terminal() -> Callable[[str], str]:
    from prompt_toolkit import PromptSession
    from prompt_toolkit.key_binding import KeyBindings
    from prompt_toolkit.output import create_output

    keys = KeyBindings()

    @keys.add("enter")
    def send(event: Any) -> None:
        # A terminal that does not mark a paste still sends it all at once.
        if event.key_processor.input_queue:
            event.current_buffer.insert_text("\n")
        else:
            event.current_buffer.validate_and_handle()

    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    output: Any = create_output(sys.stdout if sys.stdout.isatty() else sys.stderr)
    output.enable_cpr = False  # the terminal's reply would count as more input
    session = PromptSession[str](key_bindings=keys, output=output, multiline=True, prompt_continuation="... ")
    return session.prompt


def message_reader() -> Callable[[], str]:
    """What it returns gives the next message, or raises `EOFError`. Triple quotes enclose several lines."""
    read = _terminal() if sys.stdin.isatty() else _piped_line

    def message() -> str:
        text = read(">>> ")
        if not text.startswith(_QUOTES):
            return text
        while _QUOTES not in text[len(_QUOTES) :]:
            try:
                text += "\n" + read("... ")
            except EOFError:
                text += _QUOTES
        enclosed, _, rest = text[len(_QUOTES) :].partition(_QUOTES)
        return text if rest.strip() else enclosed.strip("\n")

    return message
