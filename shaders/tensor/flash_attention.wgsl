// Attention and its gradients, a tile of scores at a time (Dao et al., FlashAttention-2).
// A team of lanes has four rows of the scores. At each step a lane scores them against four columns, and then adds
// every column of the team into its own four values of the rows' results. So nothing is summed across invocations.
// It serves software adapters, and whatever flash_tiled.wgsl does not.
{% import "tensor/flash_common.wgsl" as common with context %}
{% from "tensor/flash_common.wgsl" import four_quads, gather, sums with context %}
{{ common.prelude() }}

const WORKGROUP_SIZE = 128u;

// For each column of a step, a value for each of its team's rows.
var<workgroup> weights: array<vec4f, 4u * WORKGROUP_SIZE>;
{%- if kind == "output" %}
var<workgroup> peaks: array<vec4f, WORKGROUP_SIZE>;
{%- else %}
var<workgroup> grad_scores: array<vec4f, 4u * WORKGROUP_SIZE>;
{%- endif %}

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

    {{- common.start_sums("params.lanes") }}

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
        sums0 = scaled(sums0, shrink);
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
            {{ name }}0 = add_outer({{ name }}0, {{ vectors }}_quad({{ vectors }}_at(vec4u(column)).x / 4u + min(lane, params.{{ quads }} - 1u)), {{ factors }}[slots + column]);
            {%- endfor %}
            {%- if kind == "output" %}
            total += weights[slots + column];
            {%- endif %}
        }
        {%- endif %}
    }

    {%- if sums %}
    {{ common.store_sums("params.lanes") }}
    {%- endif %}
}
