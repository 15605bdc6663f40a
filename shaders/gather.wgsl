// output[row] = source[indices[row]], or with `add`, that on top of the output. A source that is bound in parts takes a
// dispatch for each. A row whose index lies outside this part gets nothing from it.

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) local: u32) {
    let i = group_index(workgroup) * 256u + local;
    if i >= params.rows * params.columns {
        return;
    }
    let row = indices_load(i / params.columns) - params.first_row;
    let value = source_load(min(row, params.source_rows - 1u) * params.columns + i % params.columns);
    output_store(i, select(0.0, value, row < params.source_rows){% if add %} + output_load(i){% endif %});
}
