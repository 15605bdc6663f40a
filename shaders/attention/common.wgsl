// What attention's schedules share. A workgroup takes up to QUERIES queries of one sequence that use the same key and
// value head, over one split of the positions that they can see, and keeps a running softmax.
// It leaves a partial result for each: a quad of (largest score, sum of weights), then the weighted sum of values.
// A later dispatch resumes from those, over more positions or another part of the cache; combine.wgsl ends the sum.
{{- use("lib/positions.wgsl") }}

const QUADS = {{ padded_size // 4 }}u;
const OCTETS = {{ padded_size // 8 }}u;
const LOWEST = -1e30;

struct Tile {
    first_token: u32,  // of the sequence
    first_query: u32,  // among the sequence's queries of this key and value head
    kv_head: u32,
    split: u32,
    start: u32,        // the positions to visit
    stop: u32,
    cell: u32,         // of position 0, relative to this part of the cache, wrapping
    unused: u32,       // keeps what follows it in workgroup memory aligned
}

struct Query {
    exists: bool,      // one that does not repeats the last, and is not stored
    index: u32,        // token · heads + head
    position: u32,
}

fn query_of(tile: Tile, offset: u32) -> Query {
    let count = params.sequence_tokens * params.group_size;
    let number = min(tile.first_query + offset, count - 1u);
    let token = tile.first_token + number / params.group_size;
    let index = (token * params.kv_heads + tile.kv_head) * params.group_size + number % params.group_size;
    return Query(tile.first_query + offset < count, index, token_info(token).position);
}

fn tile_of(group: u32) -> Tile {
    let tiles = (params.sequence_tokens * params.group_size + QUERIES - 1u) / QUERIES;
    let number = group / params.splits / params.kv_heads;
    let token = number / tiles * params.sequence_tokens;
    var tile = Tile(token, number % tiles * QUERIES, group / params.splits % params.kv_heads, group % params.splits, 0u, 0u, 0u, 0u);

    let base = token_info(token).slot * params.capacity;
    let earliest = max(query_of(tile, 0u).position + 1u, params.window) - params.window;
    let start = max(max(earliest, params.first_position) + base, params.first_cell);
    let end = min(query_of(tile, QUERIES - 1u).position + 1u, params.end_position) + base;
    let count = max(min(end, params.first_cell + params.cells), start) - start;
    let share = max((count + params.splits - 1u) / params.splits, LEAST_SHARE);
    tile.start = start - base + min(tile.split * share, count);
    tile.stop = start - base + min((tile.split + 1u) * share, count);
    tile.cell = base - params.first_cell;
    return tile;
}

// The wrapping difference is large for a position after the query's.
fn sees(query_position: u32, position: u32) -> bool {
    return query_position - position < params.window;
}

// The first of a key's 16-byte pieces. Its value follows it.
fn key_at(tile: Tile, position: u32) -> u32 {
    return ((tile.cell + position) * params.kv_heads + tile.kv_head) * 2u * OCTETS;
}

fn partial_at(tile: Tile, query: Query) -> u32 {
    return (query.index * params.splits + tile.split) * (QUADS + 1u);
}

fn resumed(at: u32, fresh: vec4f) -> vec4f {
    return {{ "partials_quad(at)" if resume else "fresh" }};
}

fn cached(at: u32) -> mat2x4f {
    let words = cache_quad(at);
    return mat2x4f(
        vec4f(unpack2x16float(words.x), unpack2x16float(words.y)),
        vec4f(unpack2x16float(words.z), unpack2x16float(words.w)),
    );
}
