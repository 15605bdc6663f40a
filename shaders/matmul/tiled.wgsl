// The matrix product for GPUs at large batches, where arithmetic is the cost.
// A workgroup multiplies 128 decoded rows (64 of the gate and 64 of the up projection in an FFN) by up to 128 tokens,
// 16 columns at a time, through workgroup memory. Half its invocations decode a row each and the rest load a token
// each; then each accumulates 8 rows × {{ tokens }} tokens in registers.

override WORKGROUP_SIZE: u32 = 256u;
const GROUP_ROWS = {{ 64 if gated else 128 }}u;
const TOKENS = {{ 16 * tokens }}u;

// Indexed [quad][row], so that neighbouring invocations touch neighbouring banks.
var<workgroup> weight_tile: array<array<vec4f, 128>, 4>;
var<workgroup> input_tile: array<array<vec4f, TOKENS>, 4>;

// Four rows, 16 apart, as one vector for each of the quad's columns.
fn weight_columns(quad: u32, row: u32) -> mat4x4f {
    let rows = &weight_tile[quad];
    return transpose(mat4x4f((*rows)[row], (*rows)[row + 16u], (*rows)[row + 32u], (*rows)[row + 48u]));
}

fn multiply_add(columns: mat4x4f, x: vec4f, sums: vec4f) -> vec4f {
    return fma(columns[3], x.wwww, fma(columns[2], x.zzzz, fma(columns[1], x.yyyy, fma(columns[0], x.xxxx, sums))));
}

{% for weights in products %}
fn product_{{ loop.index0 }}(tile: Tile, local: u32) {
    let rows = params.{{ weights[0] }}_rows;
    let decoded_row = min(tile.row + local % GROUP_ROWS, rows - 1u);
    let loaded_token = min(tile.token + local % 128u, params.tokens - 1u);
    let row_lane = local % 16u;
    let token_lane = local / 16u;
    {%- for t in range(tokens) %}
    var low{{ t }} = vec4f();
    var high{{ t }} = vec4f();
    {%- endfor %}

    for (var half = 0u; half < (params.columns + 15u) / 16u; half++) {
        let run = half / 2u;
        {%- for w in weights %}
        if local / GROUP_ROWS == {{ loop.index0 }}u {
            let packed = {{ w }}_run(decoded_row, run, {{ w }}_block(decoded_row, run));
            let scales = {{ w }}_scales(packed);
            {%- for q in range(4) %}
            weight_tile[{{ q }}][local] = {{ w }}_values(packed, scales, half % 2u * 4u + {{ q }}u);
            {%- endfor %}
        }
        {%- endfor %}
        if local >= 128u && local < 128u + TOKENS {
            {%- for q in range(4) %}
            input_tile[{{ q }}][local - 128u] = input_at(loaded_token, half * 4u + {{ q }}u) * norm_at(half * 4u + {{ q }}u);
            {%- endfor %}
        }
        workgroupBarrier();
        for (var quad = 0u; quad < 4u; quad++) {
            let low = weight_columns(quad, row_lane);
            let high = weight_columns(quad, row_lane + 64u);
            {%- for t in range(tokens) %}
            let x{{ t }} = input_tile[quad][token_lane + {{ 16 * t }}u];
            low{{ t }} = multiply_add(low, x{{ t }}, low{{ t }});
            high{{ t }} = multiply_add(high, x{{ t }}, high{{ t }});
            {%- endfor %}
        }
        workgroupBarrier();
    }

    for (var token = tile.token + token_lane; token < min(tile.token + TOKENS, params.tokens); token += 16u) {
        for (var i = 0u; i < GROUP_ROWS / 16u; i++) {
            let row = tile.row + row_lane + i * 16u;
            if row < rows {
                let sums = vec2f(low0[i % 4u], high0[i % 4u]);
                finish(token, tile.column + row, select(sums, sums.yx, i >= 4u), 0.0);
            }
        }
        {%- for t in range(1, tokens) %}
        low{{ t - 1 }} = low{{ t }};
        high{{ t - 1 }} = high{{ t }};
        {%- endfor %}
    }
}
{% endfor %}
{% include "matmul/common.wgsl" %}
