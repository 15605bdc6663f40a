// A workgroup takes one row of logits. Its results are pairs of a token and its log-probability: first the row's
// target or else its drawn token, and then the `top` likeliest.
{{- use("lib/argmax.wgsl", "lib/reduce.wgsl") }}

const SIZE = 256u;
const WORKGROUP_SIZE = SIZE;
const LANES = SIZE;

fn candidate(row: u32, token: u32) -> vec2u {
    let rank = rank_of(logits_load(row * params.vocabulary + min(token, params.vocabulary - 1u)));
    return select(NO_CANDIDATE, vec2u(rank, token), token < params.vocabulary);
}

fn store(row: u32, place: u32, chosen: vec2u, largest: f32, log_sum: f32) {
    let at = 2u * (row * (params.top + 1u) + place);
    results_store(at, chosen.y);
    results_store(at + 1u, bitcast<u32>((value_of(chosen.x) - largest) - log_sum));
}

@compute @workgroup_size(SIZE)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
    let row = group_index(workgroup);
    // All lanes take the same number of turns: OpenGL on Mesa 22 loses the candidate of one that leaves early.
    var own = NO_CANDIDATE;
    for (var first = 0u; first < params.vocabulary; first += SIZE) {
        own = better(own, candidate(row, first + local));
    }
    let largest = value_of(best_of(own, local).x);
    var sum = 0.0;
    for (var first = 0u; first < params.vocabulary; first += SIZE) {
        sum += exp(value_of(max(candidate(row, first + local).x, rank_of(largest - 100.0))) - largest);
    }
    let log_sum = log(team_sum(vec4f(sum), local).x);
    if local == 0u {
        let wanted = settings_quad(2u * row + 1u).w;
        store(row, 0u, candidate(row, select(tokens_load(row), wanted, wanted < params.vocabulary)), largest, log_sum);
    }

    for (var place = 1u; place <= params.top; place++) {
        let best = best_of(own, local);
        if local == 0u {
            store(row, place, best, largest, log_sum);
        }
        // Only the winner's lane needs a new candidate, and all lanes search its tokens for one.
        let lane = best.y % SIZE;
        var next = NO_CANDIDATE;
        for (var first = 0u; first < params.vocabulary; first += SIZE * SIZE) {
            let other = candidate(row, first + local * SIZE + lane);
            let is_left = other.x < best.x || (other.x == best.x && other.y > best.y);
            next = better(next, select(NO_CANDIDATE, other, is_left));
        }
        next = best_of(next, local);
        own = select(own, next, local == lane);
    }
}
