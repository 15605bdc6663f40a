"""From a kernel's template and declaration to WGSL."""

import contextlib
import functools
import re
from collections.abc import Mapping
from pathlib import Path

import jinja2
from jinja2.bccache import Bucket

from gpuffn.errors import ShaderError
from gpuffn.runtime.adapter_cache import cache_folder, replace_file
from gpuffn.runtime.binding_layout import BindingLayout
from gpuffn.runtime.paths import SHADERS


def _named(declaration: str, name: str) -> str:
    """Give a generated binding its name, after renaming any local variable of its accessors that would hide it."""
    return re.sub(rf"(?<![\w.]){name}\b", f"{name}_local", declaration).replace("BINDING", name)


class _CompiledTemplates(jinja2.BytecodeCache):
    """Compiling a model's templates would take a tenth of start-up. Jinja checks each against its source."""

    def load_bytecode(self, bucket: Bucket) -> None:
        with contextlib.suppress(Exception):  # a damaged file may raise anything
            bucket.bytecode_from_string((cache_folder() / "templates" / bucket.key).read_bytes())

    def dump_bytecode(self, bucket: Bucket) -> None:
        with contextlib.suppress(OSError):
            replace_file(cache_folder() / "templates" / bucket.key, bucket.bytecode_to_string())


_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.FileSystemLoader(SHADERS),
    undefined=jinja2.StrictUndefined,
    auto_reload=False,
    bytecode_cache=_CompiledTemplates(),
)
_ENVIRONMENT.filters["named"] = _named


@functools.lru_cache(maxsize=256)
def _template(source: str | Path) -> jinja2.Template:
    if isinstance(source, Path):
        return _ENVIRONMENT.get_template(source.relative_to(SHADERS).as_posix())
    return _ENVIRONMENT.from_string(source)


def compose(
    name: str,
    source: str | Path,
    layouts: Mapping[str, BindingLayout | None],
    params: Mapping[str, str],
    values: Mapping[str, object],
    params_space: str,
) -> str:
    """The kernel's own text, then its declarations and what it uses. WGSL needs no order, and line numbers hold.

    `source` is the text, or for one of gpuffn's own kernels its file.
    """
    used: list[str] = []

    def use(*files: str) -> str:
        used.extend(file for file in files if file not in used)
        return ""

    bound = {binding: layout for binding, layout in layouts.items() if layout}
    try:
        parts = [
            _template(source).render({**layouts, **values, "use": use, "bindings": bound}),
            _ENVIRONMENT.get_template("runtime/declarations.wgsl").render(
                bindings=bound, params=params, params_space=params_space, use=use
            ),
        ]
        for file in used:  # grows as it is read, since a file may use others
            parts.append(_ENVIRONMENT.get_template(file).render({**layouts, **values}, use=use))
    except jinja2.TemplateSyntaxError as error:
        raise ShaderError(f"{error.name or name}:{error.lineno}: {error.message}") from error
    except jinja2.TemplateNotFound as error:
        raise ShaderError(f"{name}: there is no file {error.name} in {SHADERS}") from error
    except jinja2.TemplateError as error:
        raise ShaderError(f"{name}: {error}") from error
    return "\n".join(parts)
