{# What the tiled schedules share. A workgroup is a grid of ROW_LANES × TOKEN_LANES invocations, and each keeps the sums
   of up to 8 rows × `tokens` tokens in registers: half of the rows in `low` and half in `high`, which in an FFN are the
   gate's and the up projection's. #}

{% macro prelude() -%}
override WORKGROUP_SIZE: u32 = {{ size }}u;
const ROW_LANES = {{ size // lanes }}u;
const TOKEN_LANES = {{ lanes }}u;
const HALF = {{ rows if gated else rows // 2 }}u;  // the rows in `low`
const ROWS = 2u * HALF * ROW_LANES;
const GROUP_ROWS = ROWS{{ " / 2u" if gated }};
const TOKENS = {{ tokens }}u * TOKEN_LANES;

// Neighbours share a row or a token, which lets workgroup memory serve them with one read.
fn row_lane(local: u32) -> u32 {
    return local / 2u % ROW_LANES;
}

fn token_lane(local: u32) -> u32 {
    return local / (2u * ROW_LANES) * 2u + local % 2u;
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
            let sums = vec2f(low0[i % HALF], high0[i % HALF]);
    {%- if transposed %}
            let row = tile.row + 4u * (row_lane(local) + i / 4u * ROW_LANES) + i % 4u;
    {%- else %}
            let row = tile.row + row_lane(local) + i * ROW_LANES;
    {%- endif %}
            store(tile, token, row, select(sums, sums.yx, i >= HALF));
        }
    {%- for t in range(1, tokens) %}
        low{{ t - 1 }} = low{{ t }};
        high{{ t - 1 }} = high{{ t }};
    {%- endfor %}
    }
{%- endmacro %}
