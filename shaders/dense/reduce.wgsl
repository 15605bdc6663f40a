// The end of a batch of products that were split along their sums: an invocation adds up one result's shares, in a
// fixed order.
{% import "lib/batches.wgsl" as batches %}
{{ batches.prelude(["output"]) }}

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
    let index = group_index(workgroup) * 256u + local;
    let count = params.batch0 * params.batch1 * params.batch2 * params.rows * params.columns;
    if index >= count {
        return;
    }
    var sum = 0.0;
    var split = 0u;
    // A thin product has hundreds of shares, so several loads are in flight at once.
    for (; split + 7u < params.splits; split += 8u) {
{%- for turn in range(8) %}
        sum += partials_load(index + (split + {{ turn }}u) * count);
{%- endfor %}
    }
    for (; split < params.splits; split++) {
        sum += partials_load(index + split * count);
    }
    let row = index / params.columns;
    finish(row % params.rows, output_batch(batch_index(row / params.rows)) + index % params.columns, vec2f(sum), 0.0);
}
{% include "matmul/epilogue.wgsl" %}
