// Adds rows to those that their indices name. `indices` is sorted, and `order` has where each came from. The invocation
// at the first of several equal indices adds them all, so no two write the same value.

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
    let first = (group_index(workgroup) * 256u + local) / params.columns;
    let column = (group_index(workgroup) * 256u + local) % params.columns;
    if first >= params.rows {
        return;
    }
    let index = indices_load(first);
    let row = index - params.first_row;
    if row >= params.table_rows || (first > 0u && indices_load(max(first, 1u) - 1u) == index) {
        return;
    }
    var sum = output_load(row * params.columns + column);
    for (var i = first; i < params.rows && indices_load(min(i, params.rows - 1u)) == index; i++) {
        sum += source_load(u32(order_load(i)) * params.columns + column);
    }
    output_store(row * params.columns + column, sum);
}
