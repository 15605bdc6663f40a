// A batch of products of plain tensors, where arithmetic is the cost. At each step a workgroup copies a tile of both
// operands to workgroup memory, and each invocation multiplies blocks of 4 × 4 values from there.
// A small tile has fewer blocks than invocations, so several slices of the workgroup share each step's depth.

const WORKGROUP_SIZE = 256u;
const ROWS = {{ tile.rows }}u;
const COLUMNS = {{ tile.columns }}u;
const STEP = {{ tile.step }}u;
const QUADS = STEP / 4u;
const LEFT_TILE = Staging(0u, ROWS, QUADS);
const RIGHT_TILE = Staging(ROWS * QUADS, COLUMNS, QUADS);
const ROW_LANES = ROWS / 4u;
const COLUMN_LANES = COLUMNS / {{ 4 * tile.blocks }}u;
const SLICES = WORKGROUP_SIZE / (ROW_LANES * COLUMN_LANES);

// The two tiles. After the last step it holds sums.
var<workgroup> stage: array<vec4f, 4u * WORKGROUP_SIZE>;

{% set operands = [("left", "LEFT_TILE", tile.rows, left_reading), ("right", "RIGHT_TILE", tile.columns, right_reading)] %}
{% for name, staging, _, reading in operands %}
fn {{ name }}_copy(index: u32) -> Copy {
    return copy_along_{{ "depth" if reading.along_depth else "side" }}({{ staging }}, index);
}

fn staged_{{ name }}(quad: u32, block: u32) -> mat4x4f {
    return {{ name }}_block(mat4x4f({% for part in range(4) %}stage[staged_at({{ staging }}, quad, block, {{ part }}u)], {% endfor %}));
}
{% endfor %}

fn add_product(sums: mat4x4f, left: mat4x4f, right: mat4x4f) -> mat4x4f {
    return mat4x4f({% for row in range(4) %}multiply_add(right, left[{{ row }}], sums[{{ row }}]), {% endfor %});
}

// One block of each invocation passes through workgroup memory, where the slices are added and rows become contiguous.
fn store_blocks(sums: mat4x4f, start: u32, corner: vec2u, local: u32) {
    workgroupBarrier();
    let at = local / COLUMN_LANES * 4u * COLUMN_LANES + local % COLUMN_LANES;
{%- for row in range(4) %}
    stage[at + {{ row }}u * COLUMN_LANES] = sums[{{ row }}];
{%- endfor %}
    workgroupBarrier();
    let column = local % (4u * COLUMN_LANES);
    for (var row = local / (4u * COLUMN_LANES); row < 4u * ROW_LANES; row += WORKGROUP_SIZE / (4u * COLUMN_LANES)) {
        var sum = 0.0;
{%- for slice in range(tile.slices) %}
        sum += stage[({{ slice }}u * 4u * ROW_LANES + row) * COLUMN_LANES + column / 4u][column % 4u];
{%- endfor %}
        store(start, corner.x + row, corner.y + column, sum);
    }
}

{#- Each of an invocation's copies: its name, its operand, and its turn. #}
{%- set copies = [] %}
{%- for name, _, size, _ in operands %}{% for turn in range((size * tile.step + 1023) // 1024) %}
    {%- set _ = copies.append((name ~ turn, name, turn)) %}
{%- endfor %}{% endfor %}

fn multiply(batch: vec3u, corner: vec2u, split: u32, local: u32) {
    let column_lane = local % COLUMN_LANES;
    let row_lane = local / COLUMN_LANES % ROW_LANES;
    let slice = local / (COLUMN_LANES * ROW_LANES);
    let first = split * params.share;
    let end = min(first + params.share, params.depth);
    let left_start = left_batch(batch);
    let right_start = right_batch(batch);
    let left_corner = corner.x;
    let right_corner = corner.y;
{%- for copy, name, turn in copies %}
    let {{ copy }} = {{ name }}_copy(local + {{ turn }}u * WORKGROUP_SIZE);
    var {{ copy }}_values = {{ name }}_four({{ name }}_start, {{ name }}_corner + {{ copy }}.side, first + {{ copy }}.depth);
{%- endfor %}
{%- for block in range(tile.blocks) %}
    var sums{{ block }} = mat4x4f();
{%- endfor %}

    for (var depth = first; depth < end; depth += STEP) {
        workgroupBarrier();
{%- for copy, name, _ in copies %}
        stage[{{ copy }}.at] = {{ name }}_masked({{ copy }}_values, depth + {{ copy }}.depth);
{%- endfor %}
        workgroupBarrier();
        // The next step's loads are in flight while this one multiplies.
        if depth + STEP < end {
{%- for copy, name, _ in copies %}
            {{ copy }}_values = {{ name }}_four({{ name }}_start, {{ name }}_corner + {{ copy }}.side, depth + STEP + {{ copy }}.depth);
{%- endfor %}
        }
        for (var turn = 0u; turn < params.turns; turn++) {
            let quad = turn * SLICES + slice;
            let rows = staged_left(quad, row_lane);
{%- for block in range(tile.blocks) %}
            sums{{ block }} = add_product(sums{{ block }}, rows, staged_right(quad, column_lane + {{ block }}u * COLUMN_LANES));
{%- endfor %}
        }
    }

    let start = results_start(batch, split);
{%- for block in range(tile.blocks) %}
    store_blocks(sums{{ block }}, start, corner + vec2u(0u, {{ 4 * block }}u * COLUMN_LANES), local);
{%- endfor %}
}

@compute @workgroup_size(WORKGROUP_SIZE)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
    let size = vec2u(ROWS, COLUMNS);
    let tiles = (vec2u(params.rows, params.columns) + size - 1u) / size;
    let index = group_index(workgroup);
    let corner = vec2u(index % tiles.x, index / tiles.x % tiles.y) * size;
    let part = index / tiles.x / tiles.y;
    let batch = batch_index(part / params.splits);
    if batch.x < params.batch0 {
        multiply(batch, corner, part % params.splits, local);
    }
}
{% include "dense/operands.wgsl" %}
