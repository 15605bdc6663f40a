"""Chat templates, rendered by the process of template_worker.py."""

import atexit
import contextlib
import json
import os
import subprocess
import sys
import threading
from collections.abc import Mapping

from gpuffn.errors import ArgumentError, ArgumentTypeError, FileError
from gpuffn.text import template_worker


class TemplateError(FileError):
    """A template raised an exception. It may still render other messages."""


class _Worker:
    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._lock, self._owes_reply = threading.RLock(), False

    def start(self) -> subprocess.Popen[bytes]:
        with self._lock:
            if self._process is None:
                command = [sys.executable, "-I", "-S", template_worker.__file__, json.dumps(list(map(str, sys.path)))]
                pipe = subprocess.PIPE
                self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)
            return self._process

    def ask(self, request: bytes) -> bytes:
        """The reply, or nothing if the worker ran out of time or died."""
        with self._lock:
            if self._owes_reply:  # after Ctrl-C, to an earlier caller
                self.stop()
            self._owes_reply = True
            try:
                reply = self._exchange(request)
            except OSError:  # it had died before. `poll` would tell, but Ctrl-C can leave its lock held for ever.
                self.stop()
                reply = self._exchange(request)
            self._owes_reply = not reply.endswith(b"\n")
            return b"" if self._owes_reply else reply

    def _exchange(self, request: bytes) -> bytes:
        process = self.start()
        assert process.stdin and process.stdout
        process.stdin.write(request + b"\n")
        process.stdin.flush()
        return process.stdout.readline()

    def stop(self) -> None:
        process, self._process = self._process, None
        if process:
            with contextlib.suppress(OSError), process:
                process.kill()


_WORKER = _Worker()
start_template_worker = _WORKER.start
atexit.register(_WORKER.stop)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_WORKER.forget)


def render_template(template: str, variables: Mapping[str, object], origin: str) -> str:
    try:
        request = json.dumps({"template": template, "variables": variables})
    except (TypeError, ValueError) as error:
        raise ArgumentTypeError(f"messages and template options must be plain JSON data: {error}") from error
    if not (line := _WORKER.ask(request.encode())):
        limit = f"the limit of {template_worker.SECONDS} s or of its memory"
        raise FileError(f"{origin}: the chat template failed: it was stopped at {limit}")
    reply = json.loads(line)
    if "excess" in reply:
        raise FileError(f"{origin}: the chat template failed: {reply['excess']}")
    if "rejection" in reply:
        raise ArgumentError(f"messages must suit the model's chat template, which says: {reply['rejection']}")
    if "failure" in reply:
        raise TemplateError(f"{origin}: the chat template failed: {reply['failure']}")
    return str(reply["text"])
