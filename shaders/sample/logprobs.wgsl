// The first half of log-probabilities. A workgroup takes one slice of a row of logits, and sums it up in pairs of words:
// first its largest rank and its sum of exponentials, and then its `top` best candidates, in order.
{{- use("sample/log_sum.wgsl") }}

// `offset` counts from the slice's start.
fn candidate(row: u32, start: u32, offset: u32) -> vec2u {
    let token = start + offset;
    let rank = rank_of(logits_load(row * params.vocabulary + min(token, params.vocabulary - 1u)));
    return select(NO_CANDIDATE, vec2u(rank, token), offset < params.slice_size && token < params.vocabulary);
}

fn store(slice: u32, place: u32, words: vec2u) {
    let at = 2u * (slice * (params.top + 1u) + place);
    summaries_store(at, words.x);
    summaries_store(at + 1u, words.y);
}

@compute @workgroup_size(SIZE)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
    let slice = min(group_index(workgroup), params.rows * params.slices - 1u);
    let row = slice / params.slices;
    let start = slice % params.slices * params.slice_size;
    // All lanes take the same number of turns: OpenGL on Mesa 22 loses the candidate of one that leaves early.
    var own = NO_CANDIDATE;
    for (var first = 0u; first < params.slice_size; first += SIZE) {
        own = better(own, candidate(row, start, first + local));
    }
    let largest = best_of(own, local).x;
    var sum = 0.0;
    for (var first = 0u; first < params.slice_size; first += SIZE) {
        sum += relative_mass(candidate(row, start, first + local).x, largest);
    }
    sum = team_sum(vec4f(sum), local).x;
    if local == 0u {
        store(slice, 0u, vec2u(largest, bitcast<u32>(sum)));
    }

    for (var place = 1u; place < params.top + 1u; place++) {
        let best = best_of(own, local);
        if local == 0u {
            store(slice, place, best);
        }
        // Only the winner's lane needs a new candidate, and all lanes search its tokens for one.
        let lane = (best.y - start) % SIZE;
        var next = NO_CANDIDATE;
        for (var first = 0u; first < params.slice_size; first += SIZE * SIZE) {
            let other = candidate(row, start, first + local * SIZE + lane);
            let is_left = other.x < best.x || (other.x == best.x && other.y > best.y);
            next = better(next, select(NO_CANDIDATE, other, is_left));
        }
        next = best_of(next, local);
        own = select(own, next, local == lane);
    }
}
