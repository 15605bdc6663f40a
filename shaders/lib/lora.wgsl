// What the LoRA shaders share: where a tile's factors lie, and the bundles in which the outputs are taken.
{%- if tiles %}

// Some consecutive tokens that have one LoRA. Its factors start at these quads of a and b, and at this word of reach.
struct Tile {
    first: u32,
    count: u32,
    rank_quads: u32,
    a: u32,
    b: u32,
    reach: u32,
}

fn tile_at(index: u32) -> Tile {
    let entry = 4u * tiles_load(3u * index + 2u);
    return Tile(
        tiles_load(3u * index),
        tiles_load(3u * index + 1u),
        reach_load(entry),
        reach_load(entry + 1u),
        reach_load(entry + 2u),
        reach_load(entry + 3u),
    );
}
{%- endif %}
{%- if a is defined %}

// One quad of columns, from each of four neighbouring ranks.
fn a_block(at: u32, quads: u32) -> mat4x4f {
    return mat4x4f(a_quad(at), a_quad(at + quads), a_quad(at + 2u * quads), a_quad(at + 3u * quads));
}
{%- endif %}
{%- if b is defined %}

// A bundle is the even or the odd four of eight outputs, since gate and up rows alternate.
fn bundle_rows(bundle: u32) -> vec4u {
    return bundle / 2u * 8u + bundle % 2u + vec4u(0u, 2u, 4u, 6u);
}

// One quad of ranks, from each of a bundle's rows.
fn b_block(rows: vec4u, rank_quads: u32, offset: u32) -> mat4x4f {
    let at = min(rows, vec4u(params.rows - 1u)) * rank_quads + offset;
    return mat4x4f(b_quad(at.x), b_quad(at.y), b_quad(at.z), b_quad(at.w));
}

fn store_bundle(token: u32, rows: vec4u, values: vec4f) {
{%- for i in "xyzw" %}
    if rows.{{ i }} < params.rows {
        output_store(token * params.rows + rows.{{ i }}, values.{{ i }}{{ " + bias_load(rows." ~ i ~ ")" if bias }});
    }
{%- endfor %}
}
{%- endif %}
