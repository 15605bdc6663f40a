{# A weight's binding. Whatever its dtype, a kernel reads a row in runs of 32 weights, each 8 quads:

     let block = w_block(row, run);         what the 8 runs from a multiple of 8 share
     let packed = w_run(row, run, block);   the run's own bytes as well
     let scales = w_scales(packed);         factors of the two halves in .xy, and their offsets in .zw
     w_quants(packed, quad)                 four weights, before the factor and offset of their half

   `w_load(row, run)` does the first two steps, and `w_quad(row, q)` all of that for a single quad. #}

{% macro plane_type(plane) %}{{ {16: "vec4u", 8: "vec2u"}.get(plane.size, "u32") }}{% endmacro %}

{% macro run_struct(format) -%}
struct {{ format.name | upper }}_Run {
    row_start: u32,  // this and the next are carried along, since a software adapter reloads `params` at each use
    row_blocks: u32,
    index: u32,      // within its block
{%- for plane in format.planes %}
    {{ plane.name }}: {{ plane_type(plane) }},
{%- endfor %}
{%- for part in range(8 // format.grid.width if format.grid else 0) %}
    grid{{ part }}: vec4u,
{%- endfor %}
}
{%- endmacro %}

{% macro load_planes(name, format, per_run) -%}
    let first = packed.row_start;
{%- for plane in format.planes if format.is_per_run(plane) == per_run %}
    {%- set before = format.plane_starts[format.planes.index(plane)] // plane.size %}
    {
        let at = packed.row_blocks * {{ before }}u + run{{ "" if per_run else " / 8u" }};
    {%- if plane.size == 16 %}
        packed.{{ plane.name }} = {{ name }}[first + at];
    {%- elif plane.size == 8 %}
        let word = at % 2u * 2u;
        packed.{{ plane.name }} = vec2u({{ name }}[first + at / 2u][word], {{ name }}[first + at / 2u][word + 1u]);
    {%- elif plane.size == 4 %}
        packed.{{ plane.name }} = {{ name }}[first + at / 4u][at % 4u];
    {%- elif plane.size == 2 %}
        packed.{{ plane.name }} = ({{ name }}[first + at / 8u][at / 2u % 4u] >> (at % 2u * 16u)) & 0xffffu;
    {%- else %}
        packed.{{ plane.name }} = ({{ name }}[first + at / 16u][at / 4u % 4u] >> (at % 4u * 8u)) & 0xffu;
    {%- endif %}
    }
{%- endfor %}
{%- endmacro %}

{% macro single_quad(name) -%}
fn {{ name }}_values(packed: {{ name }}_Run, scales: vec4f, quad: u32) -> vec4f {
    let scale = select(scales.xz, scales.yw, quad >= 4u);
    return {{ name }}_quants(packed, quad) * scale.x + scale.y;
}
fn {{ name }}_load(row: u32, run: u32) -> {{ name }}_Run {
    return {{ name }}_run(row, run, {{ name }}_block(row, run));
}
fn {{ name }}_quad(row: u32, quad: u32) -> vec4f {
    let packed = {{ name }}_load(row, quad / 8u);
    return {{ name }}_values(packed, {{ name }}_scales(packed), quad % 8u);
}
{%- endmacro %}

{% macro packed(name, format) -%}
{% set Run = name ~ "_Run" -%}
var<storage, read> {{ name }}: array<vec4u>;
alias {{ Run }} = {{ format.name | upper }}_Run;
fn {{ name }}_block(row: u32, run: u32) -> {{ Run }} {
    var packed = {{ Run }}();
    packed.row_start = params.{{ name }}_start + row * params.{{ name }}_stride;
    packed.row_blocks = params.{{ name }}_blocks;
    {{ load_planes(name, format, false) }}
    return packed;
}
fn {{ name }}_run(row: u32, run: u32, block: {{ Run }}) -> {{ Run }} {
    var packed = block;
    packed.index = run % {{ format.runs_per_block }}u;
    {{ load_planes(name, format, true) }}
{%- for part in range(8 // format.grid.width if format.grid else 0) %}
    packed.grid{{ part }} = vec4u({% for i in range(4) %}{{ name }}_grid({{ format.name }}_entry(packed, {{ 4 * part + i }}u)), {% endfor %});
{%- endfor %}
    return packed;
}
{%- if format.grid %}
fn {{ name }}_grid(entry: u32) -> u32 {
    return {{ name }}[entry / 4u][entry % 4u];
}
{%- endif %}
{%- if format.is_float %}
fn {{ name }}_scales(packed: {{ Run }}) -> vec4f {
    return whole_run(1.0, 0.0);
}
fn {{ name }}_quants(packed: {{ Run }}, quad: u32) -> vec4f {
    return {{ format.name }}_quants(packed, quad);
}
{%- else %}
fn {{ name }}_scales(packed: {{ Run }}) -> vec4f {
    return {{ format.name }}_scales(packed) * whole_run(BYTE_UNIT, 1.0);
}
fn {{ name }}_quants(packed: {{ Run }}, quad: u32) -> vec4f {
    return unpack_bytes({{ format.name }}_bytes(packed, quad));
}
{%- endif %}
{{ single_quad(name) }}
{%- endmacro %}

{# A tensor of floats, perhaps transposed. Nothing pads its rows, so columns past the end are masked. #}
{% macro strided(name, layout) -%}
{% if layout.dtype == "f32" -%}
var<storage, read> {{ name }}: array<{{ "vec4f" if layout.quads else "f32" }}>;
{% else -%}
var<storage, read> {{ name }}: array<{{ "vec2u" if layout.quads else "u32" }}>;
fn {{ name }}_pair(word: u32) -> vec2f {
    return {{ "unpack2x16float(word)" if layout.dtype == "f16" else "bitcast<vec2f>(vec2u(word << 16u, word & 0xffff0000u))" }};
}
{% endif -%}
{% if not layout.quads -%}
fn {{ name }}_value(at: u32) -> f32 {
    return {{ name ~ "[at]" if layout.dtype == "f32" else name ~ "_pair(" ~ name ~ "[at / 2u] >> (at % 2u * 16u)).x" }};
}
{% endif -%}
alias {{ name }}_Run = vec2u;
fn {{ name }}_block(row: u32, run: u32) -> vec2u {
    return vec2u();
}
fn {{ name }}_run(row: u32, run: u32, block: vec2u) -> vec2u {
    return vec2u(params.{{ name }}_start + row * params.{{ name }}_stride, run * 32u);
}
fn {{ name }}_scales(packed: vec2u) -> vec4f {
    return vec4f(1.0, 1.0, 0.0, 0.0);
}
fn {{ name }}_quants(packed: vec2u, quad: u32) -> vec4f {
{%- if layout.quads %}
    let column = packed.y + quad * 4u;
    let stored = {{ name }}[(packed.x + min(column, params.{{ name }}_columns - 4u)) / 4u];
    let values = {{ "stored" if layout.dtype == "f32" else "vec4f(" ~ name ~ "_pair(stored.x), " ~ name ~ "_pair(stored.y))" }};
    return select(vec4f(), values, column < params.{{ name }}_columns);
{%- else %}
    let columns = packed.y + quad * 4u + vec4u(0u, 1u, 2u, 3u);
    let last = vec4u(params.{{ name }}_columns - 1u);
    let at = packed.x + min(columns, last) * params.{{ name }}_column_stride;
    let values = vec4f({{ name }}_value(at.x), {{ name }}_value(at.y), {{ name }}_value(at.z), {{ name }}_value(at.w));
    return select(vec4f(), values, columns <= last);
{%- endif %}
}
{{ single_quad(name) }}
{%- endmacro %}
