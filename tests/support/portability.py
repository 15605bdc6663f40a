"""What other WGSL compilers and drivers need and wgpu's own compiler does not check."""

import functools
import os
import re
from unittest import mock

from gpuffn.runtime.backends import dawn


def _returns_between_barriers(code):
    """Once a loop's length has differed by lane, FXC takes a later `return` to differ too, and rejects what follows."""
    bodies = dict(re.findall(r"\bfn\s+(\w+)(.*?)(?=\bfn\s|\Z)", code, re.DOTALL))
    waiting, found = set(), {"workgroupBarrier", "storageBarrier", "workgroupUniformLoad"}
    while found:
        waiting |= found
        wait = rf"\b(?:{'|'.join(waiting)})\("
        found = {name for name, body in bodies.items() if re.search(wait, body)} - waiting
    stretches = {name: re.split(wait, body)[1:-1] for name, body in bodies.items()}
    return [name for name, between in stretches.items() if re.search(r"\breturn\s*;", " ".join(between))]


def text_faults(code):
    code = re.sub(r"//.*", "", code)
    faults = [f"no initializer: {each}" for each in re.findall(r"\bvar\s+\w+[^=;]*;", code)]
    outside = re.sub(r"fn safe_tanh\(.*?\n}", "", code, flags=re.DOTALL)
    faults += [f"a bare tanh: {each}" for each in re.findall(r"\btanh\(.*", outside)]
    # Mesa 26 may try to count such a loop's iterations as it compiles, all four billion of them.
    faults += [f"a loop up to and including: {each}" for each in re.findall(r"\bfor \([^;]*;([^;]*<=[^;]*);", code)]
    nesting = {name: kind.count("array") for name, kind in re.findall(r"var<[^>]*>\s*(\w+)\s*:([^;]*);", code)}
    index = r"\[(?:[^\[\]]|\[[^\[\]]*\])*\]"
    for name, path in re.findall(rf"\b(\w+)((?:{index}|\.\w+)+)\s*(?:[-+*/%&|^]|<<|>>)?=(?!=)", code):
        if not all(re.fullmatch(r"\[\d+u?\]", each) for each in re.findall(index, path)[nesting.get(name, 0) :]):
            faults.append(f"a write to a vector at a run-time index: {name}{path}")
    # naga's HLSL defines a built-in type's zero once for each of its names, and FXC rejects the second.
    structs = re.findall(r"\bstruct\s+(\w+)", code)
    aliases = [name for name, kind in re.findall(r"\balias\s+(\w+)\s*=\s*(\w+)", code) if kind not in structs]
    aliases = [] if "subgroup_matrix" in code else aliases  # naga never sees those
    faults += [f"a zero value through an alias: {name}()" for name in aliases if re.search(rf"\b{name}\(\s*\)", code)]
    return faults + [f"a return between barriers: in {name}" for name in _returns_between_barriers(code)]


@functools.cache
def _dawn():
    import wgpudawn

    dawn.Dawn.adapters()  # sets Dawn up as gpuffn does, with its experimental features
    features = ["subgroups", *dawn.MATRIX_FEATURES - {"subgroup"}]
    with mock.patch.dict(os.environ, WGPU_BACKEND_TYPE="Null"):
        return wgpudawn.gpu.request_adapter_sync().request_device_sync(required_features=features)


def uses_subgroups(code):
    return bool(re.search(r"subgroup_size\)|subgroup[A-Z]\w*\(", code))


def compile_with_tint(code):
    # Tint requires this line and wgpu rejects it.
    _dawn().create_shader_module(code=("enable subgroups;" if uses_subgroups(code) else "") + code)


@functools.cache
def check(code, tint=True):
    assert not text_faults(code)
    if tint:
        compile_with_tint(code)
