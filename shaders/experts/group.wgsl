// Sorts the pairs of a token and an expert by their expert, and cuts each expert's share into tiles. A workgroup takes
// one expert, and an invocation a stretch of the pairs, so the order is the same every time.

const SIZE = 64u;

var<workgroup> counts: array<vec2u, SIZE>;

// As if every earlier expert ended in a tile of one pair. So some tiles are empty, and none is needed of other experts.
fn first_tile(expert: u32, first_place: u32) -> u32 {
    return (first_place + expert * (params.tile_size - 1u)) / params.tile_size;
}

@compute @workgroup_size(SIZE)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
    let expert = group_index(workgroup);
    let share = (params.pairs + SIZE - 1u) / SIZE;
    var own = vec2u();  // pairs of earlier experts, and of this one
    for (var i = 0u; i < share; i++) {
        let pair = local * share + i;
        let choice = select(expert + 1u, choices_quad(min(pair, params.pairs - 1u)).x, pair < params.pairs);
        own += vec2u(u32(choice < expert), u32(choice == expert));
    }
    counts[local] = own;
    workgroupBarrier();
    var all = vec2u();
    var before = 0u;
    for (var i = 0u; i < SIZE; i++) {
        all += counts[i];
        before += select(0u, counts[i].y, i < local);
    }

    var place = all.x + before;
    for (var pair = local * share; pair < min((local + 1u) * share, params.pairs); pair++) {
        if choices_quad(pair).x == expert {
            places_store(pair, place);
            tokens_store(place, pair / params.chosen);
            place++;
        }
    }
    let first = first_tile(expert, all.x);
    let end = all.x + all.y;
    for (var tile = first + local; tile < first_tile(expert + 1u, end); tile += SIZE) {
        let start = min(all.x + (tile - first) * params.tile_size, end);
        tiles_store_quad(tile, vec4u(expert, start, min(start + params.tile_size, end), 0u));
    }
}
