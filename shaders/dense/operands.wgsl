// How the products of plain tensors read their operands and store their sums.
// `left` is [rows, depth] and `right` is [depth, columns], each with any strides. An operand is read four values at a
// time, along its depth or along its other side: whichever lie closer together in memory.
{% import "lib/batches.wgsl" as batches %}
{{ batches.prelude(["left", "right", "output"]) }}
{{- use("lib/blocks.wgsl") }}

const OFFSETS = vec4u(0u, 1u, 2u, 3u);

{% for name, side, reading in [("left", "rows", left_reading), ("right", "columns", right_reading)] %}
// Past an edge it repeats values from within.
fn {{ name }}_four(start: u32, side: u32, depth: u32) -> vec4f {
{%- if reading.aligned and reading.along_depth %}
    return {{ name }}_quad((start + min(side, params.{{ side }} - 1u) * params.{{ name }}_{{ side }} + min(depth, params.depth - 4u)) / 4u);
{%- elif reading.aligned %}
    return {{ name }}_quad((start + min(side, params.{{ side }} - 4u) + min(depth, params.depth - 1u) * params.{{ name }}_depth) / 4u);
{%- else %}
    let sides = min(vec4u(side){{ " + OFFSETS" if not reading.along_depth }}, vec4u(params.{{ side }} - 1u));
    let depths = min(vec4u(depth){{ " + OFFSETS" if reading.along_depth }}, vec4u(params.depth - 1u));
    let at = start + sides * params.{{ name }}_{{ side }} + depths * params.{{ name }}_depth;
    return vec4f({{ name }}_load(at.x), {{ name }}_load(at.y), {{ name }}_load(at.z), {{ name }}_load(at.w));
{%- endif %}
}

// Both operands are zero past the end of the sum, since a repeated value may not be finite.
fn {{ name }}_masked(four: vec4f, depth: u32) -> vec4f {
    return select(vec4f(), four, vec4u(depth){{ " + OFFSETS" if reading.along_depth and not reading.aligned }} < vec4u(params.depth));
}

// From four such reads: four rows of `left`, or four depths of `right`.
fn {{ name }}_block(fours: mat4x4f) -> mat4x4f {
    return {{ "fours" if reading.along_depth == (name == "left") else "transpose(fours)" }};
}
{% endfor %}

// Where the results of one matrix of the batch start, for one share of a split sum.
fn results_start(batch: vec3u, split: u32) -> u32 {
{%- if partials %}
    let matrix = ((split * params.batch0 + batch.x) * params.batch1 + batch.y) * params.batch2 + batch.z;
    return matrix * params.rows * params.columns;
{%- else %}
    return output_batch(batch);
{%- endif %}
}

fn store(start: u32, row: u32, column: u32, sum: f32) {
    if row < params.rows && column < params.columns {
{%- if partials %}
        partials_store(start + row * params.columns + column, sum);
{%- else %}
        finish(row, start + column, vec2f(sum), 0.0);
{%- endif %}
    }
}
{% if not partials %}{% include "matmul/epilogue.wgsl" %}{% endif %}
