{% extends "matmul/tiled.wgsl" %}
{# A convolution through the tiled product. The product's rows are pixels, its tokens are features and its columns are taps. #}

{% set pixels = range(8 * rows // lanes) %}{# that one invocation copies #}
{% set features = range(8 * tokens * lanes // size) %}

{% block own_rows %}
    // An invocation copies four taps of a few pixels, so that it works out few places for many values.
    // Its neighbours have other taps or other pixels, whichever lie closer together in memory.
    let window_quad = select(local / COPIERS, local % 8u, params.taps_are_adjacent != 0u);
    let first_row = select(local % COPIERS, local / 8u, params.taps_are_adjacent != 0u);
    let filter_quad = local % 8u;
    {%- for p in pixels %}
    let row{{ p }} = first_row + {{ p }}u * COPIERS;
    let pixel{{ p }} = pixel_at(tile.group, tile.row + row{{ p }});
    {%- endfor %}
    {%- for f in features %}
    let token{{ f }} = local / 8u + {{ f }}u * COPIERS;
    let filter{{ f }} = filter_at(tile.group, min(tile.token + token{{ f }}, tile.end_token - 1u));
    {%- endfor %}
{%- endblock %}

{% block fill_tiles %}
    {%- for t in range(4) %}
        let window_tap{{ t }} = tap_at(run * 32u + window_quad * 4u + {{ t }}u);
        let filter_tap{{ t }} = tap_at(run * 32u + filter_quad * 4u + {{ t }}u);
    {%- endfor %}
    {%- for p in pixels %}
        let windows{{ p }} = vec4f({% for t in range(4) %}window_value(pixel{{ p }}, window_tap{{ t }}), {% endfor %});
    {%- endfor %}
    {%- for f in features %}
        let filters{{ f }} = vec4f({% for t in range(4) %}filter_value(filter{{ f }}, filter_tap{{ t }}), {% endfor %});
    {%- endfor %}
    {%- for p in pixels %}
        weight_tile[window_quad][row{{ p }} ^ window_quad] = windows{{ p }};
    {%- endfor %}
    {%- for f in features %}
        input_tile[filter_quad][token{{ f }} ^ filter_quad] = filters{{ f }};
    {%- endfor %}
{%- endblock %}

{% block operands %}
const COPIERS = {{ size // 8 }}u;  // the invocations that copy one quad of a run

struct Tile {
    group: u32,
    token: u32,
    row: u32,
    end_token: u32,
    end_row: u32,
    split: u32,
}

fn split_share(tile: Tile, count: u32) -> vec2u {
    return share_of(tile.split, count);
}

fn store(tile: Tile, token: u32, row: u32, sums: vec2f) {
    if row < tile.end_row {
        output_store(output_at(token, pixel_at(tile.group, row), tile.split), with_bias(tile.group, token, tile.split, sums.x));
    }
}

@compute @workgroup_size(WORKGROUP_SIZE)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
    let part = part_at(group_index(workgroup), TOKENS, ROWS);
    if part.group < params.group {
        matmul_0(Tile(part.group, part.feature, part.pixel, params.feature, params.pixels, part.split), local);
    }
}

{% include "convolution/windows.wgsl" %}
{% endblock %}
