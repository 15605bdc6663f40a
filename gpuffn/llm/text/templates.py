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
from gpuffn.llm.text import template_worker


class _Worker:
    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.RLock()

    def start(self) -> subprocess.Popen[bytes]:
        with self._lock:
            if self._process is None or self._process.poll() is not None:
                command = [sys.executable, "-I", "-S", template_worker.__file__, json.dumps(list(map(str, sys.path)))]
                pipe = subprocess.PIPE
                self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)
            return self._process

    def ask(self, request: bytes) -> bytes:
        """The reply, or nothing if the worker ran out of time or died."""
        with self._lock:
            process = self.start()
            assert process.stdin and process.stdout
            reply = b""
            try:
                with contextlib.suppress(OSError):
                    process.stdin.write(request + b"\n")
                    process.stdin.flush()
                    reply = process.stdout.readline()
            finally:
                if not reply.endswith(b"\n"):  # after Ctrl-C too, or the next caller would read this one's reply
                    self.stop()
            return reply if reply.endswith(b"\n") else b""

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
    stopped = {"failure": f"it was stopped at the limit of {template_worker.SECONDS} s or of its memory"}
    reply = json.loads(line) if (line := _WORKER.ask(request.encode())) else stopped
    if "rejection" in reply:
        raise ArgumentError(f"messages must suit the model's chat template, which says: {reply['rejection']}")
    if "failure" in reply:
        raise FileError(f"{origin}: the chat template failed: {reply['failure']}")
    return str(reply["text"])
