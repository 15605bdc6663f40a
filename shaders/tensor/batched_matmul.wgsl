// A batch of matrix products, with any strides. An invocation takes 4 × 4 results; past an edge it repeats the last.

alias Four = vec4<{{ type }}>;
const OFFSETS = vec4u(0u, 1u, 2u, 3u);

{% for name in ("left", "right") %}
fn {{ name }}_four(at: vec4u) -> Four {
    return Four(vec4({{ name }}_load(at.x), {{ name }}_load(at.y), {{ name }}_load(at.z), {{ name }}_load(at.w)));
}
{% endfor %}

fn store(batch: u32, row: u32, first_column: u32, sums: Four) {
    for (var i = 0u; i < 4u && row < params.rows && first_column + i < params.columns; i++) {
        let at = params.output_first + batch * params.output_batch + row * params.output_rows + (first_column + i) * params.output_columns;
        output_store(at, sums[i]{{ " + output_load(at)" if accumulate }});
    }
}

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
    let index = group_index(workgroup) * 64u + local;
    let tiles = (vec2u(params.rows, params.columns) + 3u) / 4u;
    let batch = index / tiles.y / tiles.x;
    if batch >= params.batch {
        return;
    }
    let row = index / tiles.y % tiles.x * 4u;
    let column = index % tiles.y * 4u;
    let lefts = params.left_first + batch * params.left_batch + min(row + OFFSETS, vec4u(params.rows - 1u)) * params.left_rows;
    let rights = params.right_first + batch * params.right_batch + min(column + OFFSETS, vec4u(params.columns - 1u)) * params.right_columns;
{%- for i in range(4) %}
    var sums{{ i }} = Four(0);
{%- endfor %}
    for (var k = 0u; k < params.depth; k++) {
        let a = left_four(lefts + k * params.left_depth);
        let b = right_four(rights + k * params.right_depth);
{%- for i in range(4) %}
        sums{{ i }} += a[{{ i }}] * b;
{%- endfor %}
    }
{%- for i in range(4) %}
    store(batch, row + {{ i }}u, column, sums{{ i }});
{%- endfor %}
}
