{% extends "matmul/tiled.wgsl" %}
{# A convolution through the tiled product. The product's rows are pixels, its tokens are features and its columns are taps. #}

{% block own_rows %}{% endblock %}

{% block fill_tiles %}
        fill_windows(tile, local, run);
        fill_filters(tile, local, run);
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

// An invocation takes four taps of a few pixels, so that it works out few places for many values.
fn fill_windows(tile: Tile, local: u32, run: u32) {
    // Neighbours differ in whichever of the two lies closer together in memory.
    let quad = select(local / COPIERS, local % 8u, params.taps_are_adjacent != 0u);
    let first = select(local % COPIERS, local / 8u, params.taps_are_adjacent != 0u);
{%- for t in range(4) %}
    let tap{{ t }} = tap_at(run * 32u + quad * 4u + {{ t }}u);
{%- endfor %}
{%- for c in range(8 * rows // lanes) %}
    let row{{ c }} = first + {{ c }}u * COPIERS;
    let pixel{{ c }} = pixel_at(tile.group, tile.row + row{{ c }});
    weight_tile[quad][row{{ c }} ^ quad] = vec4f({% for t in range(4) %}window_value(pixel{{ c }}, tap{{ t }}), {% endfor %});
{%- endfor %}
}

fn fill_filters(tile: Tile, local: u32, run: u32) {
    let quad = local % 8u;
{%- for t in range(4) %}
    let tap{{ t }} = tap_at(run * 32u + quad * 4u + {{ t }}u);
{%- endfor %}
{%- for c in range(8 * tokens * lanes // size) %}
    let token{{ c }} = local / 8u + {{ c }}u * COPIERS;
    let feature{{ c }} = min(tile.token + token{{ c }}, tile.end_token - 1u);
    input_tile[quad][token{{ c }} ^ quad] = vec4f({% for t in range(4) %}filter_value(tile.group, feature{{ c }}, tap{{ t }}), {% endfor %});
{%- endfor %}
}

fn split_share(tile: Tile, count: u32) -> vec2u {
    return count * (tile.split + vec2u(0u, 1u)) / params.splits;
}

fn store(tile: Tile, token: u32, row: u32, sums: vec2f) {
    if row < tile.end_row {
        store_result(tile.group, token, pixel_at(tile.group, row), tile.split, sums.x);
    }
}

@compute @workgroup_size(WORKGROUP_SIZE)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
    // Neighbouring workgroups share pixels, so that the images are read from memory once.
    let token_tiles = (params.feature + TOKENS - 1u) / TOKENS;
    let row_tiles = (params.pixels + ROWS - 1u) / ROWS;
    let index = group_index(workgroup);
    let token = index % token_tiles * TOKENS;
    let row = index / token_tiles % row_tiles * ROWS;
    let product = index / token_tiles / row_tiles;
    let group = product / params.splits;
    if group < params.group {
        matmul_0(Tile(group, token, row, params.feature, params.pixels, product % params.splits), local);
    }
}

{% include "convolution/windows.wgsl" %}
{% endblock %}
