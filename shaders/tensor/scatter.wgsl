// Adds rows to those that their indices name, or replaces those. `indices` is sorted, and `order` has where each came from.
// The invocation at the first of several equal indices takes them all in turn, so no two write the same value.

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
    var value = output_load(row * params.columns + column);
    for (var i = first; i < params.rows && indices_load(min(i, params.rows - 1u)) == index; i++) {
        value {{ "+=" if adds else "=" }} source_load(u32(order_load(i)) * params.columns + column);
    }
    output_store(row * params.columns + column, value);
}
