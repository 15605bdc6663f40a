"""From a kernel's template and declaration to WGSL."""

import functools
import re
from collections.abc import Mapping

import jinja2

from gpuffn.errors import ShaderError
from gpuffn.runtime.bindings import BindingLayout
from gpuffn.runtime.paths import SHADERS


def _named(declaration: str, name: str) -> str:
    """Give a generated binding its name, after renaming any local variable of its accessors that would hide it."""
    return re.sub(rf"(?<![\w.]){name}\b", f"{name}_local", declaration).replace("BINDING", name)


_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.FileSystemLoader(SHADERS), undefined=jinja2.StrictUndefined, auto_reload=False
)
_ENVIRONMENT.filters["named"] = _named
_template = functools.lru_cache(maxsize=256)(_ENVIRONMENT.from_string)


def compose(
    name: str,
    source: str,
    layouts: Mapping[str, BindingLayout | None],
    params: Mapping[str, str],
    values: Mapping[str, object],
    params_space: str,
) -> str:
    """The kernel's own text, then its declarations and what it uses. WGSL needs no order, and line numbers hold."""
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
