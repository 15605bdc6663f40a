
// RoPE within attention, for a sequence of one token. A workgroup rotates its own queries. If it visits the token's
// own position, it also stores that key and value, which no other split reads. Two tiles of one head store the same bits.
{{- use("attention/rope.wgsl") }}

var<workgroup> norm_factors: array<f32, QUERIES + 2u>;

// The tile's queries, then the key and the value.
fn tile_head(tile: Tile, row: u32) -> Head {
    let kind = max(row + 1u, tile.queries) - tile.queries;
    let index = select(tile.kv_head, query_of(tile, row).index % params.heads, kind == QUERY);
    return head_of(tile.first_token, kind, index);
}

fn stage_queries(tile: Tile, local: u32) {
    let stores = params.stored_heads > 0u && tile.stop == tile.first_position + 1u;
    let rows = select(0u, tile.queries + select(0u, 2u, stores), tile.start < tile.stop);
{%- if norm_weights %}
    for (var row = local; row < rows; row += SIZE) {
        let head = tile_head(tile, row);
        norm_factors[row] = norm_factor(head, sum_of_squares(head, 0u, 1u));
    }
    workgroupBarrier();
{%- endif %}
    for (var i = local; i < rows * OCTETS; i += SIZE) {
        let row = i / OCTETS;
        let octet = i % OCTETS;
        var head = tile_head(tile, row);
{%- if norm_weights %}
        head.factor = norm_factors[row];
{%- endif %}
        let values = rotated_octet(head, octet);
        if head.kind == QUERY {
            query_tile[2u * octet * QUERIES + row] = values[0];
            query_tile[(2u * octet + 1u) * QUERIES + row] = values[1];
        } else {
            let at = key_at(tile.table, tile.first_position, tile.kv_head) + (head.kind - KEY) * STORED_SIZE;
            cache_store_quad(at + octet, as_halves(values));
        }
    }
    storageBarrier();
    workgroupBarrier();
}
