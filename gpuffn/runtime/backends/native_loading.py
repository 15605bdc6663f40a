"""Loading wgpu-native quickly. Left alone, cffi's parser of C takes over a second of each start."""

import contextlib
import hashlib
import pickle
import re
from typing import Any

from gpuffn.runtime.adapter_cache import cache_folder, replace_file


def _parse_types_quickly(ffi: Any) -> None:
    """For each new type that wgpu-py names, cffi would parse all of webgpu.h's typedefs again."""
    parser = ffi._parser

    def parse_type(text: str) -> Any:
        small = type(parser)()
        keys = (f"typedef {word}" for word in re.findall(r"\w+", text))
        small._declarations = {key: parser._declarations[key] for key in keys if key in parser._declarations}
        return small.parse_type(text)

    parser.parse_type = parse_type


def load_bindings() -> Any:
    """wgpu-py's private module. The header that it parses on import is parsed once, and then read from the cache folder."""
    import cffi
    from cffi.cparser import Parser

    parse = Parser.parse

    def parse_once(parser: Any, source: str, **options: object) -> None:
        if parser._declarations or "WGPUDevice" not in source:  # another thread's library
            parse(parser, source, **options)
            return
        digest = hashlib.sha256(f"{cffi.__version__} {source}".encode()).hexdigest()
        path = cache_folder() / f"header-{digest[:16]}"
        try:
            parser._declarations, parser._int_constants = pickle.loads(path.read_bytes())
        except Exception:  # a damaged pickle may raise anything
            parse(parser, source, **options)
            with contextlib.suppress(OSError):
                replace_file(path, pickle.dumps((parser._declarations, parser._int_constants)))

    try:
        Parser.parse = parse_once
        from wgpu.backends.wgpu_native import _api
    finally:
        Parser.parse = parse
    _parse_types_quickly(_api.ffi)
    return _api
