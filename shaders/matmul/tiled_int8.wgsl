// The tiled matrix product in integers, on activations of 8 bits. Each sum runs through its runs in order, so a token gets
// the same bits from a tile of any size.
{% import "matmul/tiles.wgsl" as tiles with context %}
{{ tiles.prelude() }}
{% set half = rows if gated else rows // 2 %}
const DEPTH = ROW_LANES * TOKEN_LANES / ROWS;  // runs in a tile: one for each invocation that shares a row

// Indexed [run][piece][row]. Pieces 0 and 1 are the bytes of a run's halves, and piece 2 has its scales.
var<workgroup> weight_tile: array<array<array<vec4u, ROWS>, 3>, DEPTH>;
var<workgroup> input_tile: array<array<array<vec4u, TOKENS>, 3>, DEPTH>;

fn staged_weights(run: u32, row: u32) -> WeightRun {
    let scales = bitcast<vec4f>(weight_tile[run][2][row]);
    return WeightRun(Bytes(weight_tile[run][0][row], weight_tile[run][1][row]), scales.xy, scales.z, scales.w);
}

fn staged_input(run: u32, token: u32) -> InputRun {
    return input_run(input_tile[run][0][token], input_tile[run][1][token], input_tile[run][2][token]);
}

{% for weights in products %}
fn matmul_{{ loop.index0 }}(tile: Tile, local: u32) {
    let tile_row = local / DEPTH;
    let row = min(tile.row + tile_row % GROUP_ROWS, tile.end_row - 1u);
    let token = min(tile.token + local % TOKENS, tile.end_token - 1u);
    {{- tiles.declare() }}

    let runs = (params.columns + 31u) / 32u;
    for (var first_run = 0u; first_run < runs; first_run += DEPTH) {
        let copied_run = min(first_run + local / TOKENS % DEPTH, runs - 1u);
    {%- for piece in range(3) %}
        let copy{{ piece }} = input_quad((copied_run * 3u + {{ piece }}u) * params.tokens + token);
    {%- endfor %}
    {%- for w in weights %}
        if tile_row / GROUP_ROWS == {{ loop.index0 }}u {
            let own = {{ w }}_integers({{ w }}_load(row, min(first_run + local % DEPTH, runs - 1u)));
            weight_tile[local % DEPTH][0][tile_row] = own.bytes.first;
            weight_tile[local % DEPTH][1][tile_row] = own.bytes.second;
            weight_tile[local % DEPTH][2][tile_row] = bitcast<vec4u>(vec4f(own.factors, own.total, own.offset));
        }
    {%- endfor %}
        if local < DEPTH * TOKENS {
    {%- for piece in range(3) %}
            input_tile[local / TOKENS][{{ piece }}][local % TOKENS] = copy{{ piece }};
    {%- endfor %}
        }
        workgroupBarrier();

        for (var run = 0u; run < min(DEPTH, runs - first_run); run++) {
    {%- for t in range(tokens) %}
            let x{{ t }} = staged_input(run, token_lane(local) + {{ t }}u * TOKEN_LANES);
    {%- endfor %}
    {%- for r in range(2 * half) %}
            let row{{ r }} = staged_weights(run, row_lane(local) + {{ r }}u * ROW_LANES);
        {%- for t in range(tokens) %}
            {%- set sum = ("low" if r < half else "high") ~ t ~ "." ~ "xyzw"[r % half] %}
            {{ sum }} = {{ weights[0 if r < half else -1] }}_add_run(row{{ r }}, x{{ t }}, {{ sum }});
        {%- endfor %}
    {%- endfor %}
        }
        workgroupBarrier();
    }
{{ tiles.store_sums() }}
}
{% endfor %}
{% include "matmul/integers.wgsl" %}
{% include "matmul/splits.wgsl" %}
{% include "matmul/entry.wgsl" %}
