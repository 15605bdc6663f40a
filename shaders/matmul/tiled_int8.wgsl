// The tiled matrix product on activations that quantize.wgsl has rounded to bytes. The weights' quants stay bytes too,
// so one instruction multiplies four pairs, and the scales are applied once a run.
{% import "matmul/tiles.wgsl" as tiles with context %}
{{ tiles.prelude() }}
const DEPTH = TOKEN_LANES / 8u;  // runs in a tile: one for each invocation that shares a row
const ONES = vec4u(0x01010101u);

// Indexed [run][piece][row]. Pieces 0 and 1 are the bytes of a run's halves, and piece 2 has its scales.
var<workgroup> weight_tile: array<array<array<vec4u, ROWS>, 3>, DEPTH>;
var<workgroup> input_tile: array<array<array<vec4u, TOKENS>, 3>, DEPTH>;

fn add_dot(sum: i32, a: vec4u, b: vec4u) -> i32 {
    return sum + dot4I8Packed(a.x, b.x) + dot4I8Packed(a.y, b.y) + dot4I8Packed(a.z, b.z) + dot4I8Packed(a.w, b.w);
}

struct Pieces {
    first: vec4u,
    second: vec4u,
    scales: vec4f,
}

{% for w in products | sum(start=()) %}
{%- set format = bindings[w].format %}
// The quants less their zero, as signed bytes. The scales are each half's factor, the run's sum, and its offset.
fn {{ w }}_pieces(packed: {{ w }}_Run) -> Pieces {
    {%- for half in range(2) %}
    let bytes{{ half }} = vec4u({% for q in range(4 * half, 4 * half + 4) %}{{ format.name }}_bytes(packed, {{ q }}u), {% endfor %});
    let signed{{ half }} = (bytes{{ half }} + {{ 128 - format.zero }}u * ONES) ^ (128u * ONES);
    {%- endfor %}
    let scales = {{ format.name }}_scales(packed);
    let offset = {{ "0.0" if format.zero else "scales.z" }};
    let sum = dot(scales.xy, vec2f(vec2i(add_dot(0, signed0, ONES), add_dot(0, signed1, ONES)))) + 32.0 * offset;
    return Pieces(signed0, signed1, vec4f(scales.xy, sum, offset));
}

fn {{ w }}_add_run(w: Pieces, x: Pieces, before: f32) -> f32 {
    {%- if format.scale_size == 32 %}
    let products = f32(add_dot(add_dot(0, w.first, x.first), w.second, x.second)) * w.scales.x;
    {%- else %}
    let products = fma(f32(add_dot(0, w.first, x.first)), w.scales.x, f32(add_dot(0, w.second, x.second)) * w.scales.y);
    {%- endif %}
    let sum = fma(products, x.scales.x, fma(w.scales.z, x.scales.y, before));
    return {{ "sum" if format.zero else "fma(w.scales.w, x.scales.z, sum)" }};
}
{% endfor %}

{% for name in ("weight", "input") %}
fn {{ name }}_pieces(run: u32, at: u32) -> Pieces {
    return Pieces({{ name }}_tile[run][0][at], {{ name }}_tile[run][1][at], bitcast<vec4f>({{ name }}_tile[run][2][at]));
}
{% endfor %}

{% for weights in products %}
fn matmul_{{ loop.index0 }}(tile: Tile, local: u32) {
    let tile_row = local / DEPTH;
    let row = min(tile.row + tile_row % GROUP_ROWS, tile.end_row - 1u);
    let token = min(tile.token + local % TOKENS, tile.end_token - 1u);
    {{- tiles.declare() }}

    let runs = tile_runs(tile);
    for (var first_run = runs.x; first_run < runs.y; first_run += DEPTH) {
        let copied_run = min(first_run + local / TOKENS % DEPTH, runs.y - 1u);
    {%- for piece in range(3) %}
        let copy{{ piece }} = input_quad((copied_run * 3u + {{ piece }}u) * params.tokens + token);
    {%- endfor %}
    {%- for w in weights %}
        if tile_row / GROUP_ROWS == {{ loop.index0 }}u {
            let pieces = {{ w }}_pieces({{ w }}_load(row, min(first_run + local % DEPTH, runs.y - 1u)));
            weight_tile[local % DEPTH][0][tile_row] = pieces.first;
            weight_tile[local % DEPTH][1][tile_row] = pieces.second;
            weight_tile[local % DEPTH][2][tile_row] = bitcast<vec4u>(pieces.scales);
        }
    {%- endfor %}
        if local < DEPTH * TOKENS {
    {%- for piece in range(3) %}
            input_tile[local / TOKENS][{{ piece }}][local % TOKENS] = copy{{ piece }};
    {%- endfor %}
        }
        workgroupBarrier();

        for (var run = 0u; run < min(DEPTH, runs.y - first_run); run++) {
    {%- for t in range(tokens) %}
            let x{{ t }} = input_pieces(run, token_lane(local) + {{ t }}u * TOKEN_LANES);
    {%- endfor %}
    {%- for r in range(8) %}
            let row{{ r }} = weight_pieces(run, row_lane(local) + {{ r }}u * ROW_LANES);
        {%- for t in range(tokens) %}
            {%- set sum = ("low" if r < 4 else "high") ~ t ~ "." ~ "xyzw"[r % 4] %}
            {{ sum }} = {{ weights[0 if r < 4 else -1] }}_add_run(row{{ r }}, x{{ t }}, {{ sum }});
        {%- endfor %}
    {%- endfor %}
        }
        workgroupBarrier();
    }
{{ tiles.store_sums() }}
}
{% endfor %}
{% if not partials %}{% include "matmul/epilogue.wgsl" %}{% endif %}
{% include "matmul/entry.wgsl" %}
