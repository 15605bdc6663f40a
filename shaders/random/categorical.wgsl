// A draw from the softmax of each row: the index of the largest logit plus Gumbel noise.
{{- use("lib/threefry.wgsl", "lib/argmax.wgsl") }}

const SIZE = 64u;

@compute @workgroup_size(SIZE)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
    let row = group_index(workgroup);
    if row >= params.rows {
        return;
    }
    let stream = vec2u(key_load(0u), key_load(1u));
    var own = NO_CANDIDATE;
    for (var column = local; column < params.columns; column += SIZE) {
        let i = row * params.columns + column;
        own = better(own, vec2u(rank_of(logits_load(i) + gumbel_from(random_bits(stream, params.first + i))), column));
    }
    let best = best_of(own, local);
    if local == 0u {
        output_store(row, i32(best.y));
    }
}
