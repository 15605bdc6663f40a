// The square root of the sum of the tiles' sums of squares, by one workgroup.
{{- use("lib/reduce.wgsl", "lib/math.wgsl") }}

const WORKGROUP_SIZE = 256u;
const LANES = WORKGROUP_SIZE;

@compute @workgroup_size(WORKGROUP_SIZE)
fn main(@builtin(local_invocation_index) local: u32) {
    var sum = 0.0;
    for (var i = local; i < params.count; i += WORKGROUP_SIZE) {
        sum += partials_load(i);
    }
    let total = team_sum(vec4f(sum), local).x;
    if local == 0u {
        norm_store(0u, square_root(total));
    }
}
