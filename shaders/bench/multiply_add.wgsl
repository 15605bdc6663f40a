// The f32 multiply-add rate: 16 independent chains, 128 multiply-adds a turn. The compiler cannot know the factors.

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
    let factor = vec4f(params.factor);
    let term = vec4f(params.term);
{%- for chain in range(4) %}
    var chain{{ chain }} = vec4f(0.0, 1.0, 2.0, 3.0) + f32(local + {{ 4 * chain }}u);
{%- endfor %}
    for (var turn = 0u; turn < params.turns; turn++) {
{%- for step in range(32) %}
        chain{{ step % 4 }} = fma(chain{{ step % 4 }}, factor, term);
{%- endfor %}
    }
    sums[group_index(workgroup) * 256u + local] = dot(chain0 + chain1 + chain2 + chain3, vec4f(1.0));
}
