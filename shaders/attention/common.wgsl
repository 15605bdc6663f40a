// What attention's schedules share. A workgroup takes a tile: up to QUERIES queries of one sequence that use the same
// key and value head, over one split of the positions that they can see. It keeps a running softmax.
// With an `output` it has seen all the positions. Otherwise it leaves a partial result for each query: a quad of
// (largest score, sum of weights), then the weighted sum of values. A later pass resumes from those, over more
// positions or another part of the cache, and combine.wgsl ends the sum.
{{- use("attention/cache.wgsl", "lib/sequences.wgsl") }}

const QUERIES = {{ queries }}u;
const LOWEST = -1e30;

struct Tile {
    first_token: u32,     // of the sequence
    first_position: u32,
    table: u32,
    kv_head: u32,
    first_query: u32,     // among the sequence's queries of this key and value head
    queries: u32,
    split: u32,
    start: u32,           // the positions to visit
    stop: u32,
    unused: vec3u,        // keeps what follows it in workgroup memory aligned
}

struct Query {
    exists: bool,  // one that does not repeats the last, and is not stored
    index: u32,    // token · heads + head
    position: u32,
    ahead: u32,    // it also sees this many later positions
}

fn group_size() -> u32 {
    return params.heads / params.kv_heads;
}

fn query_of(tile: Tile, offset: u32) -> Query {
    let number = tile.first_query + min(offset, max(tile.queries, 1u) - 1u);
    let token = number / group_size();
    let index = (tile.first_token + token) * params.heads + tile.kv_head * group_size() + number % group_size();
    let ahead = {{ "token_info(tile.first_token + token).ahead" if looks_ahead is defined else "0u" }};
    return Query(offset < tile.queries, index, tile.first_position + token, ahead);
}

// As if every earlier sequence ended in a tile of one query. So some tiles are idle, and the host needs no list of them.
fn first_tile(sequence: u32) -> u32 {
    return (sequence_of(sequence).first_token * group_size() + sequence * (QUERIES - 1u)) / QUERIES;
}

fn tile_of(group: u32) -> Tile {
    let number = group / params.splits / params.kv_heads;
    var index = 0u;
    for (var step = 1u << firstLeadingBit(params.sequence_count); step > 0u; step /= 2u) {
        let later = min(index + step, params.sequence_count - 1u);
        index = select(index, later, sequence_of(later).tokens > 0u && first_tile(later) <= number);
    }
    let sequence = sequence_of(index);
    let count = sequence.tokens * group_size();
    let first = (number - first_tile(index)) * QUERIES;

    var tile = Tile();
    tile.first_token = sequence.first_token;
    tile.first_position = sequence.first_position;
    tile.table = token_info(sequence.first_token).table;
    tile.kv_head = group / params.splits % params.kv_heads;
    tile.split = group % params.splits;
    if first < count {
        tile.first_query = first;
        tile.queries = min(QUERIES, count - first);
        let earliest = max(query_of(tile, 0u).position + 1u, params.window) - params.window;
        let last = query_of(tile, QUERIES);
        let end = min(last.position + last.ahead + 1u, earliest + params.end_position);
        let start = min(earliest + params.first_position, end);
        let share = max((end - start + params.splits - 1u) / params.splits, params.least_share);
        tile.start = min(start + tile.split * share, end);
        tile.stop = min(tile.start + share, end);
    }
    return tile;
}

// The wrapping difference is large for a position after the last that the query sees.
fn sees(query: Query, position: u32) -> bool {
    return query.position + query.ahead - position < params.window + query.ahead;
}

fn partial_at(tile: Tile, query: Query) -> u32 {
    return (query.index * params.splits + tile.split) * (QUADS + 1u);
}

fn resumed(at: u32, fresh: vec4f) -> vec4f {
{%- if in_passes %}
    return select(fresh, partials_quad(at), params.resume != 0u);
{%- else %}
    return fresh;
{%- endif %}
}

{%- if output %}

fn store_output(query: Query, octet: u32, sum: mat2x4f, total: f32) {
    let at = query.index * HEAD_SIZE + 8u * octet;
    {%- for i in range(8) %}
    if 8u * octet + {{ i }}u < HEAD_SIZE {
        output_store(at + {{ i }}u, sum[{{ i // 4 }}][{{ i % 4 }}] / total);
    }
    {%- endfor %}
}
{%- endif %}
{%- if not units %}

// Quad q of query i is at q · QUERIES + i.
var<workgroup> query_tile: array<vec4f, QUADS * QUERIES>;
{%- if projections is defined %}{% include "attention/fused.wgsl" %}{% else %}

fn stage_queries(tile: Tile, local: u32) {
    for (var i = local; i < tile.queries * QUADS; i += SIZE) {
        query_tile[i % QUADS * QUERIES + i / QUADS] = query_heads_quad(query_of(tile, i / QUADS).index * QUADS + i % QUADS);
    }
    workgroupBarrier();
}
{%- endif %}
{%- endif %}
