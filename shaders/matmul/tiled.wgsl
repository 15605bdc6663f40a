// The matrix product for GPUs at large batches, where arithmetic is the cost. For each run of 32 columns, a workgroup
// decodes a tile of the weights and copies a tile of the activations to workgroup memory, and multiplies the two.
{% import "matmul/tiles.wgsl" as tiles with context %}
{{ tiles.prelude() }}
{% set sharers = lanes // 8 %}
{% set copies = 8 * tokens * lanes // size %}

// Indexed [quad][row ^ quad]. Neighbours then touch different banks, whether they differ in the row or in the quad.
var<workgroup> weight_tile: array<array<vec4f, ROWS>, 8>;
var<workgroup> input_tile: array<array<vec4f, TOKENS>, 8>;

// Four rows, as one vector for each of the quad's columns.
fn weight_columns(quad: u32, row: u32) -> mat4x4f {
    return transpose(mat4x4f({% for r in range(4) %}weight_tile[quad][row + {{ r }}u * ROW_LANES], {% endfor %}));
}

fn multiply_add(columns: mat4x4f, x: vec4f, sums: vec4f) -> vec4f {
    return fma(columns[3], x.wwww, fma(columns[2], x.zzzz, fma(columns[1], x.yyyy, fma(columns[0], x.xxxx, sums))));
}

{% macro load(weights, run, declare) %}
    {%- for w in weights %}
        {%- if declare %}
        var {{ w }}_packed = {{ w }}_Run();
        {%- endif %}
        if tile_row / GROUP_ROWS == {{ loop.index0 }}u {
            {{ w }}_packed = {{ w }}_load(row, {{ run }});
        }
    {%- endfor %}
{%- endmacro %}
{% macro load_x(run, declare) %}
        {{ "var" if declare }} norm = norm_at({{ run }} * 8u + local % 8u);
    {%- for c in range(copies) %}
        {{ "var" if declare }} copy{{ c }} = input_at(min(tile.token + local / 8u + {{ c * size // 8 }}u, params.tokens - 1u), {{ run }} * 8u + local % 8u);
    {%- endfor %}
{%- endmacro %}

{% for weights in products %}
fn product_{{ loop.index0 }}(tile: Tile, local: u32) {
    let tile_row = local / {{ sharers }}u;
    let row = min(tile.row + tile_row % GROUP_ROWS, params.{{ weights[0] }}_rows - 1u);
    {{- tiles.declare() }}

    let runs = tile_runs(tile);
    {{- load(weights, "runs.x", true) if prefetch }}
    {{- load_x("runs.x", true) if prefetch > 1 }}
    for (var run = runs.x; run < runs.y; run++) {
        {{- load(weights, "run", true) if not prefetch }}
        {{- load_x("run", true) if prefetch < 2 }}
        workgroupBarrier();
    {%- for w in weights %}
        if tile_row / GROUP_ROWS == {{ loop.index0 }}u {
            let scales = {{ w }}_scales({{ w }}_packed);
        {%- for q in range(8 // sharers) %}
            let quad{{ q }} = local % {{ sharers }}u * {{ 8 // sharers }}u + {{ q }}u;
            weight_tile[quad{{ q }}][tile_row ^ quad{{ q }}] = {{ w }}_values({{ w }}_packed, scales, quad{{ q }});
        {%- endfor %}
        }
    {%- endfor %}
    {%- for c in range(copies) %}
        input_tile[local % 8u][(local / 8u + {{ c * size // 8 }}u) ^ (local % 8u)] = copy{{ c }} * norm;
    {%- endfor %}
        workgroupBarrier();
        {{- load(weights, "min(run + 1u, runs.y - 1u)", false) if prefetch }}
        {{- load_x("min(run + 1u, runs.y - 1u)", false) if prefetch > 1 }}

    {%- for q in range(1 if rolled else 8) %}
        {{ "for (var quad = 0u; quad < 8u; quad++) {" if rolled else "{ let quad = " ~ q ~ "u;" }}
            let low = weight_columns(quad, row_lane(local) ^ quad);
            let high = weight_columns(quad, (row_lane(local) ^ quad) + ROWS / 2u);
        {%- for t in range(tokens) %}
            let x{{ t }} = input_tile[quad][(token_lane(local) ^ quad) + {{ t }}u * TOKEN_LANES];
            low{{ t }} = multiply_add(low, x{{ t }}, low{{ t }});
            high{{ t }} = multiply_add(high, x{{ t }}, high{{ t }});
        {%- endfor %}
        }
    {%- endfor %}
    }
{{ tiles.store_sums(weights) }}
}
{% endfor %}
{% include "matmul/input.wgsl" %}
{% if not partials %}{% include "matmul/epilogue.wgsl" %}{% endif %}
{% include "matmul/entry.wgsl" %}
