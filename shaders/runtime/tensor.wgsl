{# A tensor's binding. It may start before the tensor does, since offsets are aligned; the accessors allow for that.
   f16 and bf16 are kept in words, which needs no optional feature. #}

{% macro declare(name, layout) -%}
{% set access = "read_write" if layout.writes else "read" -%}
{% set is_narrow = layout.dtype in ("f16", "bf16") -%}
{% set type = "f32" if is_narrow else layout.dtype -%}
{% set widened = "unpack2x16float(%s).x" if layout.dtype == "f16" else "bitcast<f32>((%s) << 16u)" -%}
{% set unpacked = "unpack2x16float(%s)" if layout.dtype == "f16" else "bitcast<vec2f>((vec2(%s) << vec2(16u, 0u)) & vec2(0xffff0000u))" -%}
{% set narrowed = "half_bits" if layout.dtype == "f16" else "brain_float_bits" -%}
{% set start = "params." ~ name ~ "_start" -%}

{% if is_narrow and layout.writes -%}
var<storage, read_write> {{ name }}: array<atomic<u32>>;
fn {{ name }}_load(index: u32) -> f32 {
    let at = {{ start }} + index;
    return {{ widened | format("atomicLoad(&" ~ name ~ "[at / 2u]) >> (at % 2u * 16u)") }};
}
// Another invocation may be writing the other half of the word.
fn {{ name }}_store(index: u32, value: f32) {
    let at = {{ start }} + index;
    let shift = at % 2u * 16u;
    atomicAnd(&{{ name }}[at / 2u], ~(0xffffu << shift));
    atomicOr(&{{ name }}[at / 2u], {{ narrowed }}(value) << shift);
}
{% elif is_narrow and layout.quads -%}
var<storage, read> {{ name }}: array<vec2u>;
fn {{ name }}_load(index: u32) -> f32 {
    let at = {{ start }} + index;
    let words = {{ name }}[at / 4u];
    return {{ widened | format("select(words.x, words.y, at % 4u >= 2u) >> (at % 2u * 16u)") }};
}
{% elif is_narrow -%}
var<storage, read> {{ name }}: array<u32>;
fn {{ name }}_load(index: u32) -> f32 {
    let at = {{ start }} + index;
    return {{ widened | format(name ~ "[at / 2u] >> (at % 2u * 16u)") }};
}
{% elif layout.quads -%}
var<storage, {{ access }}> {{ name }}: array<vec4<{{ type }}>>;
fn {{ name }}_load(index: u32) -> {{ type }} {
    return {{ name }}[({{ start }} + index) / 4u][index % 4u];
}
{% else -%}
var<storage, {{ access }}> {{ name }}: array<{{ type }}>;
fn {{ name }}_load(index: u32) -> {{ type }} {
    return {{ name }}[{{ start }} + index];
}
{% if layout.writes -%}
fn {{ name }}_store(index: u32, value: {{ type }}) {
    {{ name }}[{{ start }} + index] = value;
}
{% endif -%}
{% endif -%}

fn {{ name }}_quad(quad: u32) -> vec4<{{ type }}> {
{%- if not layout.quads %}
    let at = quad * 4u;
    return vec4({{ name }}_load(at), {{ name }}_load(at + 1u), {{ name }}_load(at + 2u), {{ name }}_load(at + 3u));
{%- elif is_narrow %}
    {%- if layout.writes %}
    let at = {{ start }} / 2u + quad * 2u;
    let words = vec2(atomicLoad(&{{ name }}[at]), atomicLoad(&{{ name }}[at + 1u]));
    {%- else %}
    let words = {{ name }}[{{ start }} / 4u + quad];
    {%- endif %}
    return vec4({{ unpacked | format("words.x") }}, {{ unpacked | format("words.y") }});
{%- else %}
    return {{ name }}[{{ start }} / 4u + quad];
{%- endif %}
}
{% if layout.writes -%}
fn {{ name }}_store_quad(quad: u32, value: vec4<{{ type }}>) {
{%- if layout.quads and not is_narrow %}
    {{ name }}[{{ start }} / 4u + quad] = value;
{%- elif layout.quads %}
    let at = {{ start }} / 2u + quad * 2u;
    atomicStore(&{{ name }}[at], {{ narrowed }}(value.x) | ({{ narrowed }}(value.y) << 16u));
    atomicStore(&{{ name }}[at + 1u], {{ narrowed }}(value.z) | ({{ narrowed }}(value.w) << 16u));
{%- else %}
    {%- for i in range(4) %}
    {{ name }}_store(quad * 4u + {{ i }}u, value.{{ "xyzw"[i] }});
    {%- endfor %}
{%- endif %}
}
{% endif -%}
{% endmacro %}
