"""Renders chat templates in Jinja's sandbox: a line of JSON in, a line of JSON out.

A template comes with the model and is not trusted. The sandbox stops it from running code but not from looping or
allocating without end, which only a process of its own can bound. So this file runs as a script, apart from gpuffn.
"""

import contextlib
import datetime
import faulthandler
import functools
import json
import signal
import sys
from typing import Any, ClassVar, NoReturn

SECONDS = 5
MEMORY_BYTES = 1 << 30
MAX_CHARACTERS = 1 << 25


class RejectionError(Exception):
    """The template found fault with the messages."""


def _reject(message: str) -> NoReturn:
    raise RejectionError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)  # Jinja's own filter escapes HTML


@functools.lru_cache(maxsize=8)
def _compile(source: str) -> Any:
    from jinja2 import exceptions, ext, sandbox

    class Generation(ext.Extension):
        """The tag with which training marks the assistant's turns. Its content is rendered as it stands."""

        tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    class Environment(sandbox.ImmutableSandboxedEnvironment):
        def unsafe_undefined(self, obj: object, attribute: str) -> NoReturn:
            raise exceptions.SecurityError(f"access to the attribute {attribute!r} is unsafe")

    environment = Environment(trim_blocks=True, lstrip_blocks=True, extensions=[Generation, ext.loopcontrols])
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _reject
    environment.globals["strftime_now"] = lambda pattern: datetime.datetime.now().strftime(pattern)
    return environment.from_string(source)


def _answer(request: dict[str, Any]) -> dict[str, str]:
    try:
        text = _compile(request["template"]).render(request["variables"])
    except RejectionError as error:
        return {"rejection": str(error)[:500]}
    except Exception as error:
        return {"failure": f"{type(error).__name__}: {error}"[:500]}
    return {"text": text} if len(text) <= MAX_CHARACTERS else {"excess": f"it wrote over {MAX_CHARACTERS:,} characters"}


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    sys.path[:] = json.loads(sys.argv[1])
    with contextlib.suppress(ImportError, ValueError, OSError):  # Windows and macOS have only the limit on time
        import resource

        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    for line in sys.stdin:
        faulthandler.dump_traceback_later(SECONDS, exit=True)  # its timer runs even while C code holds the GIL
        print(json.dumps(_answer(json.loads(line))), flush=True)
        faulthandler.cancel_dump_traceback_later()


if __name__ == "__main__":
    main()
