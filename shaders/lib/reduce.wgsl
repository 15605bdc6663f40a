// The sum over a team: LANES neighbouring invocations of a workgroup of WORKGROUP_SIZE, both powers of two.
// Every invocation of the workgroup must call it, and each gets its own team's sum.

var<workgroup> team_partials: array<vec2f, WORKGROUP_SIZE>;

fn team_sum(value: vec2f, local: u32) -> vec2f {
    team_partials[local] = value;
    for (var step = LANES / 2u; step > 0u; step /= 2u) {
        workgroupBarrier();
        if local % LANES < step {
            team_partials[local] += team_partials[local + step];
        }
    }
    workgroupBarrier();
    return team_partials[local - local % LANES];
}
