{# What is generated from a kernel's Python declaration: its parameters, its bindings and their accessors. -#}
{% import "runtime/tensor.wgsl" as tensor -%}
{% import "runtime/weights.wgsl" as weights -%}

{% macro declare_atomic(name, type) -%}
var<storage, read_write> {{ name }}: array<atomic<{{ type }}>>;
fn {{ name }}_load(index: u32) -> {{ type }} {
    return atomicLoad(&{{ name }}[params.{{ name }}_start + index]);
}
fn {{ name }}_store(index: u32, value: {{ type }}) {
    atomicStore(&{{ name }}[params.{{ name }}_start + index], value);
}
{% endmacro -%}

struct Params {
{%- for name, type in params.items() %}
    {{ name }}: {{ type }},
{%- endfor %}
}
@group(0) @binding(0) var<{{ params_space }}> params: Params;

// A grid that is too long for one axis is folded into two.
fn group_index(workgroup: vec3u) -> u32 {
    return workgroup.y * params.grid_width + workgroup.x;
}

{% for name, layout in bindings.items() %}
@group(0) @binding({{ loop.index }})
{%- if layout.atomic %}
{{ declare_atomic("BINDING", layout.dtype) | named(name) }}
{%- elif layout.kind == "tensor" %}
{{ tensor.declare("BINDING", layout) | named(name) }}
{%- if layout.dtype == "f16" and layout.writes %}{{ use("lib/half.wgsl") }}{% endif %}
{%- if layout.dtype == "bf16" and layout.writes %}{{ use("lib/brain_float.wgsl") }}{% endif %}
{%- elif layout.kind == "packed" %}
{{ weights.packed("BINDING", layout.format) | named(name) }}
{{- use("lib/unpack.wgsl", "formats/" ~ layout.dtype ~ ".wgsl") }}
{%- else %}
{{ weights.strided("BINDING", layout) | named(name) }}
{%- endif %}
{% endfor %}

{%- for format in bindings.values() | map(attribute="format") | select | unique(attribute="name") %}
{{ weights.run_struct(format) }}
{%- endfor %}
