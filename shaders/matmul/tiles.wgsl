{# What the tiled schedules share. A workgroup is a grid of ROW_LANES × TOKEN_LANES invocations, and each keeps the sums
   of 8 rows × `tokens` tokens in registers: four rows in `low` and four in `high`, which in an FFN are the gate's and
   the up projection's. A product with too few tiles to fill a GPU is split along its sums, into `partials`. #}

{% macro prelude() -%}
override WORKGROUP_SIZE: u32 = {{ size }}u;
const ROW_LANES = {{ size // lanes }}u;
const TOKEN_LANES = {{ lanes }}u;
const ROWS = 8u * ROW_LANES;
const GROUP_ROWS = ROWS{{ " / 2u" if gated }};
const TOKENS = {{ tokens }}u * TOKEN_LANES;

// Neighbours share a row or a token, which lets workgroup memory serve them with one read.
fn row_lane(local: u32) -> u32 {
    return local / 2u % ROW_LANES;
}

fn token_lane(local: u32) -> u32 {
    return local / (2u * ROW_LANES) * 2u + local % 2u;
}

// The first run of a workgroup, and the one after its last.
fn tile_runs(tile: Tile) -> vec2u {
    let runs = (params.columns + 31u) / 32u;
    return {{ "runs * (tile.split + vec2u(0u, 1u)) / params.splits" if partials else "vec2u(0u, runs)" }};
}

fn store(tile: Tile, token: u32, row: u32, sums: vec2f) {
    if row >= tile.end_row {
        return;
    }
{%- if partials %}
    let at = ((tile.split * params.tokens + token) * params.width + tile.column + row){{ " * 2u" if gated }};
    partials_store(at, sums.x);
    {%- if gated %}
    partials_store(at + 1u, sums.y);
    {%- endif %}
{%- else %}
    finish(token, tile.column + row, sums, 0.0);
{%- endif %}
}
{%- endmacro %}

{% macro declare() -%}
{%- for t in range(tokens) %}
    var low{{ t }} = vec4f();
    var high{{ t }} = vec4f();
{%- endfor %}
{%- endmacro %}

{# The sums move down a place for each token, so the loop needs no array. #}
{% macro store_sums() %}
    for (var token = tile.token + token_lane(local); token < min(tile.token + TOKENS, tile.end_token); token += TOKEN_LANES) {
        for (var i = 0u; i < GROUP_ROWS / ROW_LANES; i++) {
            let sums = vec2f(low0[i % 4u], high0[i % 4u]);
            let row = tile.row + row_lane(local) + i * ROW_LANES;
            store(tile, token, row, select(sums, sums.yx, i >= 4u));
        }
    {%- for t in range(1, tokens) %}
        low{{ t - 1 }} = low{{ t }};
        high{{ t - 1 }} = high{{ t }};
    {%- endfor %}
    }
{%- endmacro %}
