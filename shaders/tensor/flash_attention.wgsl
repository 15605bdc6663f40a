// Attention and its gradients, a tile of scores at a time (Dao et al., FlashAttention-2).
// A team of lanes has four rows of the scores. At each step a lane scores them against four columns, and then adds
// every column of the team into its own four values of the rows' results. So nothing is summed across invocations.
// Rows are queries and columns are keys, except for the keys' gradients, where it is the other way round.
{% import "lib/batches.wgsl" as batches %}
{% set views = bindings | reject("eq", "spans") | list %}
{{ batches.prelude(views) }}
{{- use("lib/math.wgsl") }}

const WORKGROUP_SIZE = 128u;
const LOWEST = -0x1.fffffep+127f;  // a mask may hold this, and still hide nothing

// For each column of a step, a value for each of its team's rows.
var<workgroup> weights: array<vec4f, 4u * WORKGROUP_SIZE>;
{%- if kind == "output" %}
var<workgroup> peaks: array<vec4f, WORKGROUP_SIZE>;
{%- else %}
var<workgroup> grad_scores: array<vec4f, 4u * WORKGROUP_SIZE>;
{%- endif %}

var<private> batch: vec3u;
var<private> rows: vec4u;  // past the end, the last again

{% for name in views %}
fn {{ name }}_at(columns: vec4u) -> vec4u {
    return {{ name }}_batch(batch) + rows * params.{{ name }}_rows + columns * params.{{ name }}_columns;
}
{% endfor %}

{%- macro gather(name, at) -%}
vec4f({% for i in "xyzw" %}{{ name }}_load({{ at }}.{{ i }}){{ ", " if not loop.last }}{% endfor %})
{%- endmacro %}

{%- macro four_quads(name, at, quad) -%}
mat4x4f({% for i in "xyzw" %}{{ name }}_quad({{ at }}.{{ i }} + {{ quad }}){{ ", " if not loop.last }}{% endfor %})
{%- endmacro %}

{#- The dot products of four rows and four columns. #}
{%- macro multiply(of_queries, of_keys, quads, into) %}
{%- set left, right = (of_keys, of_queries) if kind == "grad_keys" else (of_queries, of_keys) %}
fn multiply_into_{{ into }}(slot: u32, columns: vec4u) {
    let left = {{ left }}_at(columns) / 4u;
    let right = {{ right }}_at(columns) / 4u;
    var sums = mat4x4f();
    for (var quad = 0u; quad < params.{{ quads }}; quad++) {
        sums += transpose({{ four_quads(left, "left", "quad") }}) * {{ four_quads(right, "right", "quad") }};
    }
    {%- for n in range(4) %}
    {{ into }}[slot + {{ n }}u] = sums[{{ n }}];
    {%- endfor %}
}
{%- endmacro %}

{{ multiply("q", "k", "key_quads", "weights") }}
{% if kind != "output" %}{{ multiply("grad_output", "v", "value_quads", "grad_scores") }}{% endif %}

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

// exp(x) for x ≤ 0, which is exactly 0 for −∞ and keeps a NaN on every driver.
fn decay(x: vec4f) -> vec4f {
    let finite = select(exp(clamp(x, vec4f(-87.0), vec4f())), vec4f(), x < vec4f(-87.0));
    return select(finite, x, (bitcast<vec4u>(x) & vec4u(0x7fffffffu)) > vec4u(0x7f800000u));
}

// A row that sees nothing has a total of 0, and gives zeros. Any other has at least 1, or NaN.
fn reciprocal(total: vec4f) -> vec4f {
    return select(1.0 / total, vec4f(), bitcast<vec4u>(total) == vec4u());
}

fn outer(quad: vec4f, by_row: vec4f) -> mat4x4f {
    return mat4x4f(quad * by_row.x, quad * by_row.y, quad * by_row.z, quad * by_row.w);
}

fn scaled(sums: mat4x4f, by_row: vec4f) -> mat4x4f {
    return mat4x4f(sums[0] * by_row.x, sums[1] * by_row.y, sums[2] * by_row.z, sums[3] * by_row.w);
}

{#- Each sum: its name, the vectors that it adds, their weights, their length, and its place in a row of the result. #}
{%- set sums = {
    "output": [("sums", "v", "weights", "value_quads", "0u")],
    "grad_queries": [("sums", "k", "grad_scores", "key_quads", "0u")],
    "grad_keys": [("sums", "q", "grad_scores", "key_quads", "0u"), ("value_sums", "grad_output", "weights", "value_quads", "params.key_quads")],
    "grad_mask": [],
}[kind] %}

@compute @workgroup_size(WORKGROUP_SIZE)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
    let tile_rows = 4u * WORKGROUP_SIZE / params.lanes;
    let tiles = (params.rows + tile_rows - 1u) / tile_rows;
    let tile_batch = batch_index(group_index(workgroup) / tiles);
    if tile_batch.x >= params.batch0 {
        return;
    }
    let lane = local % params.lanes;
    let tile_row = group_index(workgroup) % tiles * tile_rows;
    let first_row = tile_row + local / params.lanes * 4u;
    batch = tile_batch;
    rows = min(first_row + vec4u(0u, 1u, 2u, 3u), vec4u(params.rows - 1u));
    let tile_sees = seen_by(tile_row, tile_rows);
    let team_sees = seen_by(first_row, 4u);

    {%- for name, _, _, _, _ in sums %}
    var {{ name }} = mat4x4f();
    {%- endfor %}
    {%- if kind == "output" %}
    var largest = vec4f(LOWEST);
    var total = vec4f();
    {%- endif %}
    {%- if sums %}
    if params.resume != 0u {
        let at = result_at(vec4u()) / 4u;
        {%- for name, _, _, quads, place in sums %}
        let {{ name }}_at = at + {{ place }} + min(lane, params.{{ quads }} - 1u);
        {{ name }} = {{ four_quads("result", name ~ "_at", "0u") }};
        {%- endfor %}
        {%- if kind == "output" %}
        let largest_at = statistics_at(vec4u());
        largest = {{ gather("statistics", "largest_at") }};
        total = {{ gather("statistics", "(largest_at + 1u)") }};
        sums = scaled(sums, total);
        {%- endif %}
    }
    {%- endif %}

    for (var step = tile_sees.x; step < tile_sees.y; step += 4u * params.lanes) {
        let slots = 4u * (local - lane) - step;  // a column's slot is this much more
        let first = step + 4u * lane;
        let own = vec2u(max(first, team_sees.x), min(first + 4u, team_sees.y));
        workgroupBarrier();
        if own.x < own.y {
            let columns = min(first + vec4u(0u, 1u, 2u, 3u), vec4u(params.columns - 1u));
            multiply_into_weights(4u * local, columns);
            {%- if kind != "output" %}
            multiply_into_grad_scores(4u * local, columns);
            {%- endif %}
        }
        {%- if kind == "output" %}
        var peak = largest;
        for (var column = own.x; column < own.y; column++) {
            let value = score(weights[slots + column], column);
            weights[slots + column] = value;
            peak = max(peak, value);
        }
        peaks[local] = peak;
        workgroupBarrier();
        for (var other = 0u; other < params.lanes; other++) {
            peak = max(peak, peaks[local - lane + other]);
        }
        let shrink = decay(largest - peak);
        sums = scaled(sums, shrink);
        total *= shrink;
        largest = peak;
        for (var column = own.x; column < own.y; column++) {
            weights[slots + column] = decay(weights[slots + column] - largest);
        }
        {%- else %}
        for (var column = own.x; column < own.y; column++) {
            let at = statistics_at(vec4u(column));
            let largest = {{ gather("statistics", "at") }};
            let total = {{ gather("statistics", "(at + 1u)") }};
            let mean_grad = {{ gather("statistics", "(at + 2u)") }};
            let weight = decay(score(weights[slots + column], column) - largest) * reciprocal(total);
            let grad = weight * (grad_scores[slots + column] - mean_grad);
            {%- if kind == "grad_mask" %}
            let place = result_at(vec4u(column));
            {%- for i in "xyzw" %}
            if first_row + {{ loop.index0 }}u < params.rows {
                result_store(place.{{ i }}, grad.{{ i }});
            }
            {%- endfor %}
            {%- else %}
            weights[slots + column] = weight;
            grad_scores[slots + column] = grad * params.scale;
            {%- endif %}
        }
        {%- endif %}
        {%- if sums %}
        workgroupBarrier();
        for (var column = max(step, team_sees.x); column < min(step + 4u * params.lanes, team_sees.y); column++) {
            {%- for name, vectors, factors, quads, _ in sums %}
            {{ name }} += outer({{ vectors }}_quad({{ vectors }}_at(vec4u(column)).x / 4u + min(lane, params.{{ quads }} - 1u)), {{ factors }}[slots + column]);
            {%- endfor %}
            {%- if kind == "output" %}
            total += weights[slots + column];
            {%- endif %}
        }
        {%- endif %}
    }

    {%- if sums %}
    storageBarrier();  // other lanes resume from what is overwritten here
    {%- if kind == "output" %}
    sums = scaled(sums, reciprocal(total));
    {%- endif %}
    let at = result_at(vec4u()) / 4u + lane;
    {%- for i in "xyzw" %}
    {%- set row = loop.index0 %}
    {%- for name, _, _, quads, place in sums %}
    if first_row + {{ row }}u < params.rows && lane < params.{{ quads }} {
        result_store_quad(at.{{ i }} + {{ place }}, {{ name }}[{{ row }}]);
    }
    {%- endfor %}
    {%- if kind == "output" %}
    if first_row + {{ row }}u < params.rows && lane == 0u {
        statistics_store(statistics_at(vec4u()).{{ i }}, largest.{{ i }});
        statistics_store(statistics_at(vec4u()).{{ i }} + 1u, total.{{ i }});
    }
    {%- endif %}
    {%- endfor %}
    {%- endif %}
}
