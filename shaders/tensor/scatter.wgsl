// Adds rows to those that their indices name, or replaces those. `indices` is sorted, and `order` has where each came from.
// The invocation at the first of several equal indices takes them all in turn, so no two write the same value.
// Indices that are distinct need no order. With `batched`, each of several matrices takes the same indices.

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
    let source_row = (group_index(workgroup) * 256u + local) / params.columns;
    let column = (group_index(workgroup) * 256u + local) % params.columns;
    if source_row >= params.matrices * params.rows {
        return;
    }
    let matrix = {{ "source_row / params.rows" if batched else "0u" }};
    let first = source_row - matrix * params.rows;
    let index = indices_load(first);
    let row = index - params.first_row;
    if row >= params.table_rows || (first > 0u && indices_load(max(first, 1u) - 1u) == index) {
        return;
    }
    let at = (matrix * params.table_rows + row) * params.columns + column;
    var value = output_load(at);
    for (var i = first; i < params.rows && indices_load(min(i, params.rows - 1u)) == index; i++) {
        let taken = matrix * params.source_rows + {{ "u32(order_load(i))" if order else "i" }};
        value {{ "+=" if adds else "=" }} source_load(taken * params.columns + column);
    }
    output_store(at, value);
}
