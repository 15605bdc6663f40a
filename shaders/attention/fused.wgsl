
// RoPE within attention, for a sequence of one token. A workgroup rotates its own queries. If it visits the token's
// own position, it also stores that key and value, which no other split reads. Two tiles of one head store the same bits.
{{- use("attention/rope.wgsl") }}

const NORM_LANES = {{ 16 if queries == 4 else 4 }}u;  // invocations that share a head's sum of squares
var<workgroup> norm_squares: array<f32, (QUERIES + 2u) * NORM_LANES>;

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
    for (var i = local; i < rows * NORM_LANES; i += SIZE) {
        norm_squares[i] = sum_of_squares(tile_head(tile, i / NORM_LANES), i % NORM_LANES, NORM_LANES);
    }
    workgroupBarrier();
{%- endif %}
    for (var i = local; i < rows * OCTETS; i += SIZE) {
        let row = i / OCTETS;
        let octet = i % OCTETS;
        var head = tile_head(tile, row);
{%- if norm_weights %}
        var squares = 0.0;
        for (var lane = 0u; lane < NORM_LANES; lane++) {
            squares += norm_squares[row * NORM_LANES + lane];
        }
        head.factor = norm_factor(head, squares);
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
