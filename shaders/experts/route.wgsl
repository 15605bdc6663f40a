// Chooses each token's experts, and weights them by a softmax. A workgroup takes one token. An expert's rank is the
// number of experts that beat it, so no invocation waits for another, and a tie goes to the lower index.
{{- use("lib/math.wgsl", "lib/exponentials.wgsl") }}

const SIZE = {{ size }}u;

var<workgroup> keys: array<u32, {{ experts }}>;
var<workgroup> ranked: array<u32, {{ experts }}>;

fn exponential_at(rank: u32) -> f32 {
    return exponential(from_sort_key(keys[ranked[rank]]) - from_sort_key(keys[ranked[0]]));
}

@compute @workgroup_size(SIZE)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
    let token = min(group_index(workgroup), params.tokens - 1u);
    for (var first = 0u; first < params.count; first += SIZE) {  // FXC wants the same turns for all, before a barrier
        let expert = min(first + local, params.count - 1u);
        keys[expert] = sort_key(logits_load(token * params.count + expert));
    }
    workgroupBarrier();
    for (var first = 0u; first < params.count; first += SIZE) {
        let expert = min(first + local, params.count - 1u);
        let own = keys[expert];
        var rank = 0u;
        for (var other = 0u; other < params.count; other++) {
            rank += u32(keys[other] > own || (keys[other] == own && other < expert));
        }
        ranked[rank] = expert;
    }
    workgroupBarrier();
    var total = 0.0;
    for (var rank = 0u; rank < params.summed; rank++) {
        total += exponential_at(rank);
    }
    for (var rank = local; rank < params.chosen; rank += SIZE) {
        let pair = token * params.chosen + rank;
        tiles_store_quad(pair, vec4u(ranked[rank], pair, pair + 1u, 0u));
        weights_store(pair, exponential_at(rank) / total{% if scales %} * scales_load(ranked[rank]){% endif %});
    }
}
