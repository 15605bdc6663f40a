// A batch of products of plain tensors that have few rows or few columns, where reading the operands is the cost.
// A team of invocations shares one block of results. Lane i takes quads i, i + lanes and so on of the depth.
// A team's lanes are `spacing` apart in the workgroup, so that neighbouring invocations read neighbouring values.

const WORKGROUP_SIZE = 256u;
const ROWS = {{ tile.rows }}u;
const COLUMNS = {{ tile.columns }}u;

// Each row of a block, for each invocation.
var<workgroup> stage: array<vec4f, ROWS * WORKGROUP_SIZE>;

{% for name, reading in [("left", left_reading), ("right", right_reading)] %}
fn {{ name }}_part(start: u32, side: u32, depth: u32, part: u32) -> vec4f {
{%- if reading.along_depth %}
    return {{ name }}_masked({{ name }}_four(start, side + part, depth), depth);
{%- else %}
    return {{ name }}_masked({{ name }}_four(start, side, depth + part), depth + part);
{%- endif %}
}

fn load_{{ name }}(start: u32, side: u32, depth: u32) -> mat4x4f {
    return {{ name }}_block(mat4x4f({% for part in range(4) %}{{ name }}_part(start, side, depth, {{ part }}u), {% endfor %}));
}
{% endfor %}

@compute @workgroup_size(WORKGROUP_SIZE)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
    let lane = local / params.spacing % params.lanes;
    let team = local / params.spacing / params.lanes * params.spacing + local % params.spacing;
    let split = group_index(workgroup) % params.splits;
    let index = group_index(workgroup) / params.splits * (WORKGROUP_SIZE / params.lanes) + team;
    let size = vec2u(ROWS, COLUMNS);
    let blocks = (vec2u(params.rows, params.columns) + size - 1u) / size;
    let corner = vec2u(index / blocks.y % blocks.x, index % blocks.y) * size;
    let batch = batch_index(index / blocks.y / blocks.x);
    let has_block = batch.x < params.batch0;
    let left_start = left_batch(batch);
    let right_start = right_batch(batch);
    let first = split * params.share;
    let end = select(0u, min(first + params.share, params.depth), has_block);

{%- for row in range(tile.rows) %}
    var sums{{ row }} = vec4f();
{%- endfor %}
    for (var depth = first + 4u * lane; depth < end; depth += 4u * params.lanes) {
{%- if tile.rows == 1 %}
        let rows = array(left_part(left_start, corner.x, depth, 0u));
{%- else %}
        let rows = load_left(left_start, corner.x, depth);
{%- endif %}
{%- if tile.columns == 1 %}
        let column = right_part(right_start, corner.y, depth, 0u);
    {%- for row in range(tile.rows) %}
        sums{{ row }}.x += dot(rows[{{ row }}], column);
    {%- endfor %}
{%- else %}
        let columns = load_right(right_start, corner.y, depth);
    {%- for row in range(tile.rows) %}
        sums{{ row }} = multiply_add(columns, rows[{{ row }}], sums{{ row }});
    {%- endfor %}
{%- endif %}
    }

{%- for row in range(tile.rows) %}
    stage[{{ row }}u * WORKGROUP_SIZE + local] = sums{{ row }};
{%- endfor %}
    for (var step = params.lanes / 2u; step > 0u; step /= 2u) {
        workgroupBarrier();
        if lane < step {
{%- for row in range(tile.rows) %}
            stage[{{ row }}u * WORKGROUP_SIZE + local] += stage[{{ row }}u * WORKGROUP_SIZE + local + step * params.spacing];
{%- endfor %}
        }
    }
    workgroupBarrier();

    let start = results_start(batch, split);
    let leader = local - lane * params.spacing;
    for (var result = lane; result < select(0u, ROWS * COLUMNS, has_block); result += params.lanes) {
        let row = result / COLUMNS;
        let column = result % COLUMNS;
        store(start, corner.x + row, corner.y + column, stage[row * WORKGROUP_SIZE + leader][column]);
    }
}
{% include "dense/operands.wgsl" %}
