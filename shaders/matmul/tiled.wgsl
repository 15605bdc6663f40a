// The matrix product for GPUs at large batches, where arithmetic is the cost. For each run of 32 columns, a workgroup
// decodes a tile of the weights and copies a tile of the activations to workgroup memory, and multiplies the two.
{% import "matmul/tiles.wgsl" as tiles with context %}
{{ tiles.prelude() }}
{#- convolution/tiled.wgsl replaces the blocks, which say where the operands come from. #}
{% set sharers = lanes // 8 %}{# invocations that decode parts of one row's run #}
{% set copies = 8 * tokens * lanes // size %}{# quads of the activations for each invocation #}

// Indexed [quad][row ^ quad]. Neighbours then touch different banks, whether they differ in the row or in the quad.
{%- if transposed %}
// A transposed weight comes in quads of rows instead, so it is indexed [quad][column within the quad][quad of rows].
{%- endif %}
var<workgroup> weight_tile: array<array<vec4f, ROWS>, 8>;
var<workgroup> input_tile: array<array<vec4f, TOKENS>, 8>;

// Four rows, as one vector for each of the quad's columns.
fn weight_columns(quad: u32, lane: u32, half: u32) -> mat4x4f {
{%- if transposed %}
    return mat4x4f({% for c in range(4) %}weight_tile[quad][{{ c }}u * ROWS / 4u + half * ROW_LANES + lane], {% endfor %});
{%- else %}
    let row = (lane ^ quad) + half * ROWS / 2u;
    return transpose(mat4x4f({% for r in range(4) %}weight_tile[quad][row + {{ r }}u * ROW_LANES], {% endfor %}));
{%- endif %}
}

fn multiply_add(columns: mat4x4f, x: vec4f, sums: vec4f) -> vec4f {
    return fma(columns[3], x.wwww, fma(columns[2], x.zzzz, fma(columns[1], x.yyyy, fma(columns[0], x.xxxx, sums))));
}

{% for weights in products %}
fn matmul_{{ loop.index0 }}(tile: Tile, local: u32) {
{%- block own_rows scoped %}
    let tile_row = local / {{ sharers }}u;
    {%- if transposed %}
    let column = tile_row / (ROWS / 32u);  // within the run. It is a row of the stored weight.
    let place = tile_row % (ROWS / 32u);
    let stored_run = min(tile.row / 32u + place, (tile.end_row - 1u) / 32u);
    {%- else %}
    let row = min(tile.row + tile_row % GROUP_ROWS, tile.end_row - 1u);
    {%- endif %}
{%- endblock %}
    {{- tiles.declare() }}

    let runs = split_share(tile, (params.columns + 31u) / 32u);
    for (var run = runs.x; run < runs.y; run++) {
{%- block fill_tiles scoped %}
        // Eight neighbours copy one token's run, so that their loads are contiguous.
        let copied_quad = local % 8u;
        let norm = norm_at(run * 8u + copied_quad);
    {%- for c in range(copies) %}
        let copied_token{{ c }} = local / 8u + {{ c * size // 8 }}u;
        let copy{{ c }} = input_at(min(tile.token + copied_token{{ c }}, tile.end_token - 1u), run * 8u + copied_quad);
    {%- endfor %}
    {%- for w in weights %}
        if tile_row / GROUP_ROWS == {{ loop.index0 }}u {
            let packed = {{ w }}_load({{ "stored_row(run * 32u + column), stored_run" if transposed else "row, run" }});
            let scales = {{ w }}_scales(packed);
        {%- for q in range(8 // sharers) %}
            let quad{{ q }} = local % {{ sharers }}u * {{ 8 // sharers }}u + {{ q }}u;
            let values{{ q }} = {{ w }}_values(packed, scales, quad{{ q }});
            {%- if transposed %}
            weight_tile[column / 4u][column % 4u * ROWS / 4u + 8u * place + quad{{ q }}] = values{{ q }};
            {%- else %}
            weight_tile[quad{{ q }}][tile_row ^ quad{{ q }}] = values{{ q }};
            {%- endif %}
        {%- endfor %}
        }
    {%- endfor %}
    {%- for c in range(copies) %}
        input_tile[copied_quad][copied_token{{ c }} ^ copied_quad] = copy{{ c }} * norm;
    {%- endfor %}
{%- endblock %}
        workgroupBarrier();

        for (var quad = 0u; quad < 8u; quad++) {
            let low = weight_columns(quad, row_lane(local), 0u);
            let high = weight_columns(quad, row_lane(local), 1u);
    {%- for t in range(tokens) %}
            let x{{ t }} = input_tile[quad][(token_lane(local) ^ quad) + {{ t }}u * TOKEN_LANES];
            low{{ t }} = multiply_add(low, x{{ t }}, low{{ t }});
            high{{ t }} = multiply_add(high, x{{ t }}, high{{ t }});
    {%- endfor %}
        }
        workgroupBarrier();
    }
{{ tiles.store_sums() }}
}
{% endfor %}
{% block operands %}{% include "matmul/input.wgsl" %}
{% include "matmul/splits.wgsl" %}
{% include "matmul/entry.wgsl" %}{% endblock %}
