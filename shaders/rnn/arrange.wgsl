// Decodes one direction's recurrent matrix into the order in which persistent.wgsl reads it, padded with zeros.
{% include "rnn/shares.wgsl" %}

fn quad_or_zeros(row: u32, quad: u32) -> vec4f {
    let last_quad = (params.columns - 1u) / 4u;
    let values = weight_quad(min(row, params.rows - 1u), min(quad, last_quad));
    return select(vec4f(), values, row < params.rows && quad <= last_quad);
}

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
    let index = group_index(workgroup) * 64u + local;
    let turn = index / WORKGROUP_SIZE;
    let reader = index % WORKGROUP_SIZE;
    if turn < TURNS {
        let row = reader % ROW_LANES;
        let quad = reader / ROW_LANES * TURNS + turn;
        let columns = transpose(mat4x4f({% for r in range(4) %}quad_or_zeros(row + {{ r }}u * ROW_LANES, quad), {% endfor %}));
{%- for c in range(4) %}
        arranged_store_quad(arranged_at(params.direction, turn, {{ c }}u, reader), columns[{{ c }}]);
{%- endfor %}
    }
}
