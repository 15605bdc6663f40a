// A product with too few tiles to fill a GPU is split along its sums, into `partials`, and reduce.wgsl ends it.

// Of a sum's `count` parts, the first that this workgroup takes, and the one after its last.
fn split_share(tile: Tile, count: u32) -> vec2u {
    return {{ "count * (tile.split + vec2u(0u, 1u)) / params.splits" if partials else "vec2u(0u, count)" }};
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
{% if not partials %}{% include "matmul/epilogue.wgsl" %}{% endif %}
