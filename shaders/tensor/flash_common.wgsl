{# What the two schedules of attention over tensors share. A team of lanes has four rows of the scores.
   Rows are queries and columns are keys, except for the keys' gradients, where it is the other way round. #}
{% import "lib/batches.wgsl" as batches %}

{%- macro gather(name, at) -%}
vec4f({% for i in "xyzw" %}{{ name }}_load({{ at }}.{{ i }}){{ ", " if not loop.last }}{% endfor %})
{%- endmacro %}

{%- macro four_quads(name, at, quad) -%}
mat4x4f({% for i in "xyzw" %}{{ name }}_quad({{ at }}.{{ i }} + {{ quad }}){{ ", " if not loop.last }}{% endfor %})
{%- endmacro %}

{#- Each sum: its name, the vectors that it adds, their weights, their length, and its place in a row of the result. #}
{%- set sums = {
    "output": [("sums", "v", "weights", "value_quads", "0u")],
    "grad_queries": [("sums", "k", "grad_scores", "key_quads", "0u")],
    "grad_keys": [("sums", "q", "grad_scores", "key_quads", "0u"), ("value_sums", "grad_output", "weights", "value_quads", "params.key_quads")],
    "grad_mask": [],
}[kind] %}

{% macro prelude() -%}
{% set views = bindings | reject("eq", "spans") | list %}
{{ batches.prelude(views) }}
{{- use("lib/softmax.wgsl") }}

var<private> batch: vec3u;
var<private> rows: vec4u;  // past the end, the last again

{% for name in views %}
fn {{ name }}_at(columns: vec4u) -> vec4u {
    return {{ name }}_batch(batch) + rows * params.{{ name }}_rows + columns * params.{{ name }}_columns;
}
{% endfor %}

{%- if spans %}

// The tokens, from x up to y, of a token's own sequence. Sequences lie one after another.
fn span_of(token: u32) -> vec2i {
    return vec2i(vec2u(spans_load(2u * token), spans_load(2u * token + 1u)));
}
{%- endif %}

// The columns, from x up to y, that any of `count` rows can see.
fn seen_by(first: u32, count: u32) -> vec2u {
    var ends = vec2i(i32(first) + params.lowest, i32(min(first + count, params.rows)) + params.highest);
    {%- if spans %}
    let tokens = params.first_row + min(vec2u(first, first + count - 1u), vec2u(params.rows - 1u));
    let own = vec2i(span_of(tokens.x).x, span_of(tokens.y).y) - i32(params.first_column);
    ends = vec2i(max(ends.x, own.x), min(ends.y, own.y));
    {%- endif %}
    return select(vec2u(), vec2u(clamp(ends, vec2i(), vec2i(i32(params.columns)))), first < params.rows);
}

fn score(product: vec4f, column: u32) -> vec4f {
    var value = product * params.scale;
    {%- if mask %}
    let at = mask_at(vec4u(column));
    value += {{ gather("mask", "at") }};
    {%- endif %}
    let ahead = vec4i(i32(column)) - vec4i(rows);
    var beyond = max(params.lowest - ahead, ahead - params.highest);
    {%- if spans %}
    let own = span_of(params.first_column + column) - i32(params.first_row);
    beyond = max(beyond, max(own.x - vec4i(rows), vec4i(rows) + 1 - own.y));
    {%- endif %}
    return select(value, vec4f(-infinity()), beyond > vec4i());
}

// Add a quad, times a weight for each row, to the sums of four rows.
fn add_outer(sums: mat4x4f, quad: vec4f, by_row: vec4f) -> mat4x4f {
    return mat4x4f({% for row in range(4) %}fma(quad, vec4f(by_row[{{ row }}]), sums[{{ row }}]), {% endfor %});
}

fn scaled(sums: mat4x4f, by_row: vec4f) -> mat4x4f {
    return mat4x4f(sums[0] * by_row.x, sums[1] * by_row.y, sums[2] * by_row.z, sums[3] * by_row.w);
}
{%- endmacro %}

{# Declare the sums, of which a lane has `blocks` quads that are `lanes` apart, and go on from an earlier dispatch's.
   Where the keys are split, a row of the result has each share's output in turn, and so has a row of the statistics. #}
{% macro start_sums(lanes, blocks=1, split="0u") -%}
    {%- for name, _, _, _, _ in sums %}{% for block in range(blocks) %}
    var {{ name }}{{ block }} = mat4x4f();
    {%- endfor %}{% endfor %}
    {%- if kind == "output" %}
    var largest = vec4f(LOWEST);
    var total = vec4f();
    {%- endif %}
    {%- if sums %}
    if params.resume != 0u {
        let at = result_at(vec4u()) / 4u + {{ split }} * params.value_quads;
        {%- if kind == "output" %}
        let largest_at = statistics_at(vec4u()) + 2u * {{ split }};
        largest = {{ gather("statistics", "largest_at") }};
        total = {{ gather("statistics", "(largest_at + 1u)") }};
        {%- endif %}
        {%- for name, _, _, quads, place in sums %}{% for block in range(blocks) %}
        let {{ name }}{{ block }}_at = at + {{ place }} + min(lane + {{ block }}u * {{ lanes }}, params.{{ quads }} - 1u);
        {{ name }}{{ block }} = {{ four_quads("result", name ~ block ~ "_at", "0u") }};
        {%- if kind == "output" %}
        sums{{ block }} = scaled(sums{{ block }}, total);
        {%- endif %}
        {%- endfor %}{% endfor %}
    }
    {%- endif %}
{%- endmacro %}

{% macro store_sums(lanes, blocks=1, split="0u") -%}
    storageBarrier();  // other lanes resume from what is overwritten here
    {%- for block in range(blocks) if kind == "output" %}
    sums{{ block }} = scaled(sums{{ block }}, reciprocal(total));
    {%- endfor %}
    let at = result_at(vec4u()) / 4u + {{ split }} * params.value_quads + lane;
    {%- for i in "xyzw" %}
    {%- set row = loop.index0 %}
    {%- for name, _, _, quads, place in sums %}{% for block in range(blocks) %}
    if first_row + {{ row }}u < params.rows && lane + {{ block }}u * {{ lanes }} < params.{{ quads }} {
        result_store_quad(at.{{ i }} + {{ place }} + {{ block }}u * {{ lanes }}, {{ name }}{{ block }}[{{ row }}]);
    }
    {%- endfor %}{% endfor %}
    {%- if kind == "output" %}
    if first_row + {{ row }}u < params.rows && lane == 0u {
        statistics_store(statistics_at(vec4u()).{{ i }} + 2u * {{ split }}, largest.{{ i }});
        statistics_store(statistics_at(vec4u()).{{ i }} + 2u * {{ split }} + 1u, total.{{ i }});
    }
    {%- endif %}
    {%- endfor %}
{%- endmacro %}
