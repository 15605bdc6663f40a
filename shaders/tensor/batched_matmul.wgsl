// A batch of matrix products, with any strides. An invocation takes 4 × 4 results; past an edge it repeats the last.
// It shares nothing, which suits a software adapter. A GPU multiplies floats with the shaders of dense/.
{% import "lib/batches.wgsl" as batches %}
{{ batches.prelude(bindings) }}

alias Four = vec4<{{ type }}>;
const OFFSETS = vec4u(0u, 1u, 2u, 3u);

{% for name in ("left", "right") %}
fn {{ name }}_four(at: vec4u) -> Four {
    return Four(vec4({{ name }}_load(at.x), {{ name }}_load(at.y), {{ name }}_load(at.z), {{ name }}_load(at.w)));
}
{% endfor %}

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
    let index = group_index(workgroup) * 64u + local;
    let tiles = (vec2u(params.rows, params.columns) + 3u) / 4u;
    let batch = batch_index(index / tiles.y / tiles.x);
    if batch.x >= params.batch0 {
        return;
    }
    let row = index / tiles.y % tiles.x * 4u;
    let column = index % tiles.y * 4u;
    let lefts = left_batch(batch) + min(row + OFFSETS, vec4u(params.rows - 1u)) * params.left_rows;
    let rights = right_batch(batch) + min(column + OFFSETS, vec4u(params.columns - 1u)) * params.right_columns;
{%- for i in range(4) %}
    var sums{{ i }} = Four(0);
{%- endfor %}
    // Read once, since a software adapter reloads `params` at each use.
    let depth = params.depth;
    let steps = vec4u(params.left_depth, params.right_depth, params.output_rows, params.output_columns);
    for (var k = 0u; k < depth; k++) {
        let a = left_four(lefts + k * steps.x);
        let b = right_four(rights + k * steps.y);
{%- for i in range(4) %}
        sums{{ i }} += a[{{ i }}] * b;
{%- endfor %}
    }
    let first = output_batch(batch) + row * steps.z + column * steps.w;
    let left_over = vec2u(params.rows - row, params.columns - column);
{%- for i in range(4) %}{% for j in range(4) %}
    if left_over.x > {{ i }}u && left_over.y > {{ j }}u {
        let at = first + {{ i }}u * steps.z + {{ j }}u * steps.w;
        output_store(at, sums{{ i }}[{{ j }}]{{ " + output_load(at)" if accumulate }});
    }
{%- endfor %}{% endfor %}
}
