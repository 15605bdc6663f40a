// The second half of log-probabilities. A workgroup takes one row, and an invocation the summary of one of its slices.
// The results are pairs of a token and its log-probability: first the row's target or else its drawn token, and then the
// `top` likeliest.
{{- use("sample/log_sum.wgsl") }}

fn summary(row: u32, slice: u32, place: u32) -> vec2u {
    let at = 2u * ((row * params.slices + min(slice, params.slices - 1u)) * (params.top + 1u) + min(place, params.top));
    return vec2u(summaries_load(at), summaries_load(at + 1u));
}

fn store(row: u32, place: u32, chosen: vec2u, largest: u32, log_sum: f32) {
    let at = 2u * (row * (params.top + 1u) + place);
    results_store(at, chosen.y);
    results_store(at + 1u, bitcast<u32>((value_of(chosen.x) - value_of(largest)) - log_sum));
}

@compute @workgroup_size(SIZE)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
    let row = min(group_index(workgroup), params.rows - 1u);
    let has_slice = local < params.slices;
    let own = summary(row, local, 0u);
    let largest = best_of(vec2u(own.x, local), local).x;
    let mass = select(0.0, bitcast<f32>(own.y) * relative_mass(own.x, largest), has_slice);
    let log_sum = log(team_sum(vec4f(mass), local).x);
    if local == 0u {
        let wanted = settings_quad(2u * row + 1u).w;
        let token = select(tokens_load(row), wanted, wanted < params.vocabulary);
        let rank = rank_of(logits_load(row * params.vocabulary + min(token, params.vocabulary - 1u)));
        store(row, 0u, select(NO_CANDIDATE, vec2u(rank, token), token < params.vocabulary), largest, log_sum);
    }

    var own_place = 1u;
    for (var place = 1u; place < params.top + 1u; place++) {
        let offered = select(NO_CANDIDATE, summary(row, local, own_place), has_slice);
        let best = best_of(offered, local);
        if local == 0u {
            store(row, place, best, largest, log_sum);
        }
        own_place += u32(offered.y == best.y);
    }
}
