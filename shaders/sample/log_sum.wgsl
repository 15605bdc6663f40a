// What the two halves of log-probabilities share.
{{- use("lib/argmax.wgsl", "lib/reduce.wgsl") }}

const SIZE = 256u;
const WORKGROUP_SIZE = SIZE;
const LANES = SIZE;

// exp(value − largest). The floor keeps a banned token's minus infinity out of the arithmetic.
fn relative_mass(rank: u32, largest: u32) -> f32 {
    let floor = rank_of(-1e38);
    return exp(value_of(max(rank, floor)) - value_of(max(largest, floor)));
}
