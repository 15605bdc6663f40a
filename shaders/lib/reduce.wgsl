// Reductions over a team: LANES neighbouring invocations of a workgroup of WORKGROUP_SIZE, LANES a power of two.
// Every invocation of the workgroup must make the call, and each gets its own team's result.

var<workgroup> team_partials: array<vec4f, WORKGROUP_SIZE>;

{% for name, combined in [("sum", "own + other"), ("max", "max(own, other)")] -%}
fn team_{{ name }}(value: vec4f, local: u32) -> vec4f {
    workgroupBarrier();
    team_partials[local] = value;
    for (var step = LANES / 2u; step > 0u; step /= 2u) {
        workgroupBarrier();
        if local % LANES < step {
            let own = team_partials[local];
            let other = team_partials[local + step];
            team_partials[local] = {{ combined }};
        }
    }
    workgroupBarrier();
    return team_partials[local - local % LANES];
}

{% endfor -%}
