// Running sums or products along rows. An invocation takes one block of neighbouring values. A first pass gives each
// block's total. A second starts each block from its carry, which stands for all of the blocks before it.

const BLOCK = {{ block }}u;

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
    let index = group_index(workgroup) * 64u + local;
    let blocks = (params.length + BLOCK - 1u) / BLOCK;
    let row = index / blocks;
    if row >= params.rows {
        return;
    }
    let first = row * params.length + index % blocks * BLOCK;
    let end = min(first + BLOCK, (row + 1u) * params.length);
    var total = {{ "carries_load(index)" if carries else type ~ ("(0)" if kind == "sum" else "(1)") }};
    for (var at = first; at < end; at++) {
        let next = total {{ "+" if kind == "sum" else "*" }} input_load(at);
        {%- if output %}
        output_store(at, select(next, total, params.is_exclusive != 0u));
        {%- endif %}
        total = next;
    }
    {%- if totals %}
    totals_store(index, total);
    {%- endif %}
}
