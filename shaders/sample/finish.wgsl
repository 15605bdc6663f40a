// The best of the winners of a row's slices is its next token.
{{- use("lib/argmax.wgsl") }}

const SIZE = 128u;  // a lane for each slice

@compute @workgroup_size(SIZE)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
    let row = group_index(workgroup);
    let slice = row * params.slices + min(local, params.slices - 1u);
    let winner = best_of(vec2u(winners_load(2u * slice), winners_load(2u * slice + 1u)), local);
    if local == 0u {
        tokens_store(row, winner.y);
    }
}
